"""What the loaders that compute with torch share: base classes, the paged cache, attention and the trial."""
