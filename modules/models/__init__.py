"""What a model is: its spec, its tensors and its tokenizer, from either kind of file."""
