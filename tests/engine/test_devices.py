"""What the engine makes of a GPU, with a pretended one."""

import os
from unittest.mock import patch

import pytest
import torch

from twinpod_engine.devices import limit_cublas_workspace


@pytest.mark.parametrize(
    ("capability", "given", "expected"),
    [((9, 0), None, ":1024:1"), ((9, 0), ":4096:8", ":4096:8"), ((8, 0), None, None)],
)
def test_only_hopper_gets_a_small_workspace_and_a_users_own_is_kept(capability, given, expected):
    with (
        patch.dict(os.environ, {"CUBLAS_WORKSPACE_CONFIG": given} if given else {}, clear=True),
        patch("torch.cuda.get_device_capability", return_value=capability),
    ):
        limit_cublas_workspace(torch.device("cuda", 0))
        assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == expected
