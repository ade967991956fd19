"""Tries the installed back ends on a tiny model, for `tiller doctor` and for the installer."""
