"""Models behind one contract: tokens in, logits out (private)."""
