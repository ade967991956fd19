"""Finding, downloading and deleting models."""
