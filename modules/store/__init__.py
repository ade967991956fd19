"""What users keep on disk (private)."""
