"""The cache's one owner: what is held for whom, what fits, and what is forgotten first."""
