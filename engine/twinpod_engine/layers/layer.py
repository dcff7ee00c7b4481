"""How a layer tells the loader where a checkpoint's tensors go."""

from collections.abc import Sequence

from torch import Tensor, nn


class Layer(nn.Module):
    def parts(self, parameter: Tensor) -> Sequence[Tensor]:
        """Give a view of one of this layer's parameters for each tensor that it is stacked from."""
        return (parameter,)
