"""Tiny and scripted models, and ways to drive them. The tests use these too."""
