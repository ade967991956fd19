"""Tiller's internals. All of it is private and may change, except `modules.extensions.interface`."""
