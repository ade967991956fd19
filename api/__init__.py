"""The HTTP routes. The routes are public; this package's Python names are private."""
