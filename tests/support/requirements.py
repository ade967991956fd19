"""What to do when a program that a test needs is not installed."""

import os

import pytest


def lacking(what):
    """Skips, except in CI, which installs everything but a GPU."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
