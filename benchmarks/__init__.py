"""Benchmarks. Each measures both sides of its ratios in one run: `python -m benchmarks.NAME --help`."""
