"""The logits processors and their compiled kernels (private)."""
