"""The router, which checks requests, sends them to the worker and turns its tokens into text (private)."""
