"""Runs inside vLLM, and gives its random weights the two exceptions that Twinpod's have.

A random bias dwarfs the product that it is added to, and a small scale brings the stream to zero.
Either would send every token to the same experts, so that a step read only those.
"""

from importlib import import_module
from typing import Any

_Worker: Any = import_module("vllm.v1.worker.gpu_worker").Worker


class Worker(_Worker):  # type: ignore[misc]
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        for name, tensor in self.get_model().state_dict().items():
            if name.endswith("bias"):
                tensor.zero_()
            elif name.endswith("layer_scalar"):
                tensor.fill_(1)
