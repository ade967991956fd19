"""The page's application: its chats, notebooks, settings and running replies (private)."""
