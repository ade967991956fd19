"""A model's chat format: how a chat becomes a prompt, and a reply becomes thinking, text and calls."""
