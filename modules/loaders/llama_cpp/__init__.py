"""GGUF files that run through llama.cpp."""
