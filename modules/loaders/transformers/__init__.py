"""Models that transformers defines."""
