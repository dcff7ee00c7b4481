"""Triton compiles without a GPU, so cards that no test runs on are at least compiled for."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

# The shared memory that one program may have, from the CUDA programming guide.
CARDS = {"A100": (80, 163 * 1024), "L40": (89, 99 * 1024), "H100": (90, 227 * 1024)}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.slow
def test_every_kernel_fits_the_card_and_only_hopper_chains_launches(card, dtype):
    architecture, shared_bytes = CARDS[card]
    arguments = map(str, (architecture, shared_bytes, dtype))
    command = [sys.executable, "-m", "tests.kernels.compile_for", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}

    kernels = [
        line.split() for line in subprocess.check_output(command, env=environment).splitlines()
    ]

    assert {name for name, _, _ in kernels} >= {
        b"_attend_tiles",
        b"_fused_product",
        b"_multiply",
        b"_expand",
        b"_widen",
    }
    assert [name for name, used, _ in kernels if int(used) > shared_bytes] == []
    assert {int(chained) for _, _, chained in kernels} == {architecture >= 90}
