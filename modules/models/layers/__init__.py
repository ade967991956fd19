"""The parts that layers are made of, as data. Each part lists its own tensors, under transformers' usual names."""
