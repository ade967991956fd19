"""The fused step, which runs a whole forward pass on Tiller's own CPU kernels."""
