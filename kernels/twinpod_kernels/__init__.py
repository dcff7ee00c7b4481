"""Triton kernels, each beside the PyTorch form that defines it and serves on a CPU."""
