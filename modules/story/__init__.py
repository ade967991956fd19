"""Builds the page's prompts from a story, its memory and its lore. It stores nothing and calls no model."""
