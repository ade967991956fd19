"""The first two steps of opening a model: finding its files, and planning how it will run. No weights are read."""
