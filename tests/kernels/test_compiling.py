"""Triton compiles without a GPU, so cards that no test runs on are at least compiled for."""

import json
import subprocess
import sys

import pytest

from tests.services.pods import DEADLINE_SECONDS, environment

pytest.importorskip("triton")

# Each card's architecture, and the shared memory that one program may have.
CARDS = {
    "A100": (80, 163 * 1024),
    "L40": (89, 99 * 1024),
    "H100": (90, 227 * 1024),
    "MI300X": ("gfx942", 64 * 1024),
}


def compiled(card, dtype, *launches):
    """Check that each kernel fits, and that only Hopper chains launches. Describe each."""
    architecture, shared_bytes = CARDS[card]
    arguments = map(str, (architecture, shared_bytes, dtype, *launches))
    command = [sys.executable, "-m", "tests.kernels.compile_for", *arguments]
    variables = environment({"TRITON_INTERPRET": "0"})

    output = subprocess.check_output(command, env=variables, text=True, timeout=DEADLINE_SECONDS)

    kernels = list(map(json.loads, output.splitlines()))
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > shared_bytes] == []
    assert {kernel["is_chained"] for kernel in kernels} == {card == "H100"}
    return kernels


def compile_for(card, dtype, launches):
    return {kernel["name"] for kernel in compiled(card, dtype, launches)}


def test_attention_and_a_gemm_compile_for_hopper():
    names = compile_for("H100", "bfloat16", "a_few")
    assert names >= {"_hopper_attention", "_flash_decoding", "_small_gemm"}


def test_no_product_of_dequantized_weights_is_left_running_on_hopper():
    kernels = compiled("H100", "bfloat16", "dequantizing")
    assert {each["name"] for each in kernels} >= {"_small_gemm", "_grouped_gemm", "_mxfp4_gemm"}
    assert not any(each["leaves_a_product_running"] for each in kernels)


def test_attention_and_a_gemm_compile_for_amd():
    names = compile_for("MI300X", "bfloat16", "a_few")
    assert names == {"_flash_attention", "_flash_decoding", "_small_gemm"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.slow
def test_every_kernel_fits_the_card_and_only_hopper_chains_launches(card, dtype):
    names = compile_for(card, dtype, "everything")
    assert names >= {"_flash_attention", "_small_gemm", "_grouped_gemm", "_expand", "_dequantize"}


@pytest.mark.parametrize("card", ["L40", "H100", "MI300X"])
@pytest.mark.slow
def test_heads_of_256_and_512_fit_the_card(card):
    assert compile_for(card, "bfloat16", "gemma_4") >= {"_flash_attention", "_add_normalized"}


@pytest.mark.parametrize("card", ["L40", "H100", "MI300X"])
@pytest.mark.slow
def test_latent_attention_fits_the_card(card):
    names = compile_for(card, "bfloat16", "latent")
    assert names >= {"_latent_decoding", "_latent_tiles", "_expanded_tiles"}
    assert ("_hopper_expanded" in names) == (card == "H100")


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.slow
def test_the_recurrent_kernels_fit_the_card(card):
    assert compile_for(card, "bfloat16", "hybrids") >= {"_scan_steps", "_scan_chunks"}


@pytest.mark.parametrize(
    ("card", "dtype"), [("L40", "float32"), ("H100", "float16"), ("MI300X", "float16")]
)
@pytest.mark.slow
def test_the_encoders_kernels_fit_the_card(card, dtype):
    assert "_flash_attention" in compile_for(card, dtype, "encoders")


@pytest.mark.parametrize(
    ("card", "launches"),
    [("A100", "everything"), ("L40", "everything"), ("H100", "everything"), ("H100", "gemma_4")],
)
@pytest.mark.slow
def test_the_invariant_kernels_leave_the_compiler_no_choice_of_arithmetic(card, launches):
    """Those that have one program for each token may, since each is compiled only once."""
    by_token = {"_normalize", "_add_normalized", "_write_cache", "_quantize_tokens"}
    by_token |= {"_chunk_argmax", "_pick_token", "_log_softmax"}
    kernels = compiled(card, "bfloat16", launches, "invariant")
    assert {kernel["name"] for kernel in kernels if kernel["may_contract"]} <= by_token
    # Before Hopper there is one instruction, so every tile of a product permutes alike.
    assert card != "H100" or not any(kernel["permutes"] for kernel in kernels)
