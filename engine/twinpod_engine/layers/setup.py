"""What a model and its layers are built from."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from twinpod_engine.parallel.ranks import ALONE, Ranks
from twinpod_kernels.kernel_set import Kernels


@dataclass(frozen=True, kw_only=True)
class ModelSetup:
    """The one argument of a model's constructor. It only ever gains fields."""

    config: Any  # transformers' configuration object for the language model
    whole_config: Any = None  # the same for the whole checkpoint, which may have a tower too
    kernels: Kernels
    dtype: torch.dtype
    device: torch.device
    context_length: int
    ranks: Ranks = ALONE

    def parameter(self, *shape: int) -> nn.Parameter:
        """Make room for a tensor of the checkpoint."""
        return nn.Parameter(torch.empty(shape, dtype=self.dtype, device=self.device), False)
