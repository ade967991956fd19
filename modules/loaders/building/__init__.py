"""The last step of opening a model: building the loader that a plan names."""
