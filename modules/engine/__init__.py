"""The worker: scheduler, step, prefix cache and drafts (private)."""
