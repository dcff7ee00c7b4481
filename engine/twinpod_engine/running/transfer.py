"""Moves data between the host and the device, without making the host wait."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """PyTorch does not reuse a pinned buffer until the copies that read it are done."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The result is valid only once the step's event has passed."""
    return tensor.to("cpu", non_blocking=True)
