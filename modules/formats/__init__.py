"""Reads and writes other apps' files: character cards, lorebooks and presets. It knows no database."""
