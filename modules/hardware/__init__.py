"""What the machine has: cores, GPUs and free memory."""
