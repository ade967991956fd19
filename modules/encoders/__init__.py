"""Embedders and rerankers. Each runs in a process of its own."""
