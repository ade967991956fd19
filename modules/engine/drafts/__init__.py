"""Speculative decoding: drafts of the next tokens, which the step then verifies."""
