"""Tokens and text: decoding, matching, grammars and merging (private)."""
