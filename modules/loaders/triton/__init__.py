"""The GPU step: Triton kernels around transformers' modules, and CUDA graphs around both."""
