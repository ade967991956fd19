"""Chooses and installs the packages that suit this machine. It runs before any are there, so it imports none."""
