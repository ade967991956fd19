"""Matrix products on packed weights, for the CPU."""
