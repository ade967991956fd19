"""Requests in, text out (private)."""
