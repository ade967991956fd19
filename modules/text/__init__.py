"""Token bytes, the matcher and chat templates (private)."""
