"""Triton kernels, each beside the PyTorch form that defines it and serves on a CPU.

`name.py` holds an operation's types and its PyTorch form, and `name_triton.py` a function of the
same signature on Triton. Callers get one family or the other from `kernel_set`.
"""
