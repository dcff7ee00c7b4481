"""Each kernel test runs in Triton's interpreter, and again on the GPU."""

from dataclasses import dataclass

import pytest
import torch

# Errors are relative, in the Euclidean norm, against float32 arithmetic on the same inputs. Each
# bound is a few roundings of its dtype.
BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


@dataclass
class Bench:
    device: str
    dtype: torch.dtype

    @property
    def on_gpu(self):
        return self.device == "cuda"

    def random(self, *shape, scale=1.0):
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype)

    def ints(self, values):
        return torch.as_tensor(values).to(self.device, torch.int32)

    def assert_close(self, got, expected):
        """Row by row, so that one wrong token cannot hide among many right ones."""
        assert got.shape == expected.shape
        assert got.dtype == self.dtype
        errors = (got.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        assert errors.max() < BOUNDS[self.dtype]


def case(device, dtype):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    return pytest.param(Bench(device, getattr(torch, dtype)), id=f"{device}-{dtype}", marks=marks)


# The interpreter's bfloat16 products are not to be trusted.
@pytest.fixture(
    params=[
        case("cpu", "float32"),
        case("cpu", "float16"),
        case("cuda", "float32"),
        case("cuda", "float16"),
        case("cuda", "bfloat16"),
    ]
)
def bench(request):
    torch.manual_seed(0)
    return request.param
