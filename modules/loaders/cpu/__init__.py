"""Tiller's own CPU kernels, and the fused step for the Llama family that is made of them."""
