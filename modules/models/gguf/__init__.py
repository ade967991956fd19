"""Reading GGUF files without llama.cpp."""
