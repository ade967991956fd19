"""Chooses and installs the packages that suit this machine. It runs before any are installed, so it imports none."""
