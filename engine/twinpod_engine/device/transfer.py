"""Moves data between the host and the device, without making the host wait."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def _staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """PyTorch does not reuse a pinned buffer until the copies that read it are done."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return _staged(values, device).to(device, non_blocking=True)


def upload_into(tensor: Tensor, values: NDArray[Any]) -> None:
    tensor.copy_(_staged(values, tensor.device), non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The result is valid only once the step's event has passed."""
    return tensor.to("cpu", non_blocking=True)


class Mirror:
    """An array's copy at a fixed place on the device, where a CUDA graph can read it."""

    def __init__(self, values: NDArray[np.int32], device: torch.device) -> None:
        self.tensor = torch.tensor(values, device=device)
        self._bytes = values.tobytes()

    def show(self, values: NDArray[np.int32]) -> None:
        """While the same requests decode, most steps are alike, and upload nothing."""
        if (shown := values.tobytes()) != self._bytes:
            self._bytes = shown
            upload_into(self.tensor, values)
