"""Where the model runs, and in which dtype."""

import os
from typing import Any

import torch

from twinpod_engine.errors import StartError
from twinpod_engine.options import EngineOptions


def choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartError("--device is cuda, but PyTorch finds no GPU")
    if torch.cuda.get_device_capability() < (8, 0):
        name = torch.cuda.get_device_name()
        raise StartError(f"the kernels need an Ampere GPU or newer, not {name}; use --device cpu")
    return torch.device("cuda", torch.cuda.current_device())


def limit_cublas_workspace(device: torch.device) -> None:
    """Call it before the first product.

    With Hopper's default of 32 MiB, cuBLAS picks kernels that take up to a third longer over the
    long rows of a down projection, for steps of up to a few hundred tokens.
    """
    if device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":1024:1")  # one buffer, in KiB


def choose_dtype(options: EngineOptions, config: Any, device: torch.device) -> torch.dtype:
    automatic = (device.type == "cuda" and config.dtype) or torch.float32
    dtype: torch.dtype = automatic if options.dtype == "auto" else getattr(torch, options.dtype)
    return dtype
