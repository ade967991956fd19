"""Workers as Ray Serve replicas (private)."""
