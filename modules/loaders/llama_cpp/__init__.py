"""GGUF files, on the fused step or through llama.cpp."""
