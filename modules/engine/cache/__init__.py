"""The KV cache manager, which decides what each sequence holds, what fits, and what is evicted first."""
