"""The data folder as a whole: its locks, backups, snapshots and restores."""
