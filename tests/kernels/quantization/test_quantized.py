from dataclasses import replace

import pytest
import torch

from tests.kernels.conftest import Bench
from twinpod_kernels.linear.reference import Weights, linear
from twinpod_kernels.moe.reference import Experts, Routing, mix_experts
from twinpod_kernels.norm import Norm
from twinpod_kernels.norm.reference import normalize
from twinpod_kernels.quantization.activation_order import InputOrder
from twinpod_kernels.quantization.reference import (
    BITS,
    FP4_GROUPS,
    FP8,
    Quantized,
    dequantize,
    quantize,
    quantize_tokens,
)

pytest.importorskip("triton")

# The scheme, the inputs that share a scale, and whether there are zero points.
FORMS = [
    ("fp8", None, False),
    ("fp8", 128, False),
    ("int8", None, False),
    ("int8", 32, True),
    ("int4", None, True),
    ("int4", 32, False),
    ("int4", 128, True),
    ("mxfp4", 32, False),
    ("nvfp4", 16, False),
    ("codebook4", 64, False),
]
every_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)))


def random_matrix(bench, outputs, inputs, form):
    """Every code turns up, but for FP8's two that are not numbers."""
    scheme, group, has_zeros = form
    levels, groups = 2 ** BITS[scheme], inputs // (group or inputs)
    codes = torch.randint(256, (outputs, inputs * BITS[scheme] // 8)).byte()
    if scheme in FP4_GROUPS:
        sizes = (torch.rand(outputs, groups) * 4 - 2).exp2().repeat_interleave(group, 1)
        rounded = quantize(sizes * inputs**-0.5, scheme)
        return replace(rounded, codes=codes).to(bench.device)
    codes[codes.view(FP8).isnan() & (scheme == "fp8")] = 0
    scales = (torch.rand(outputs, groups) + 0.5) * 4 / levels * inputs**-0.5
    if scheme == "codebook4":
        codebook = torch.randn(16) * 4
        return Quantized(scheme, codes, scales, None, group or inputs, codebook=codebook).to(
            bench.device
        )
    scales = scales.half() if group == 32 else scales
    zeros = torch.randint(levels, (outputs, groups)).byte() if has_zeros else None
    return Quantized(scheme, codes, scales, zeros, group or inputs).to(bench.device)


def test_a_weight_is_its_code_less_the_zero_times_the_scale():
    codes, scales = torch.tensor([[0x21, 0xF0]]).byte(), torch.tensor([[2.0, 0.5]])
    with_zeros = Quantized("int4", codes, scales, torch.tensor([[1, 3]]).byte(), 2)
    assert dequantize(with_zeros, torch.float32).tolist() == [[0, 2, -1.5, 6]]
    assert dequantize(Quantized("int8", codes, scales, None, 1), torch.float32).tolist() == [
        [-190, 56]
    ]


@pytest.mark.parametrize(
    ("scheme", "steps"),
    [("fp8", 14), ("int8", 127), ("int4", 7.5), ("mxfp4", 1.5), ("nvfp4", 2.8), ("codebook4", 7)],
)
def test_rounding_is_off_by_half_a_step_at_most_and_keeps_zeros(scheme, steps):
    matrix = torch.randn(6, 192, generator=torch.Generator().manual_seed(0))
    matrix[0], matrix[1], matrix[2] = 0, matrix[1].abs(), matrix[2] * 1e-6
    errors = (dequantize(quantize(matrix, scheme), torch.float32) - matrix).abs()
    assert (errors <= matrix.abs().amax(1, True) / steps / 2).all()


def test_fp8_weights_take_the_scale_that_errs_least():
    matrix = torch.randn(64, 192, generator=torch.Generator().manual_seed(0))
    searched, first_try = (
        (dequantize(rounded, torch.float32) - matrix).norm(dim=1)
        for rounded in (quantize(matrix, "fp8"), quantize_tokens(matrix))
    )
    assert (searched <= first_try).all()
    assert (searched < first_try).float().mean() > 0.5


def test_weights_that_were_fp8_codes_come_back_whichever_code_is_largest():
    codes = torch.arange(119, 127)[:, None] - torch.arange(40)
    matrix = codes.byte().view(FP8).float() * 0.003
    torch.testing.assert_close(dequantize(quantize(matrix, "fp8"), torch.float32), matrix)


@pytest.mark.parametrize("columns", [(0, 600), (0, 300), (300, 600), (200, 400), (410, 450)])
def test_columns_can_be_cut_inside_a_group_or_a_ragged_last_one(columns):
    whole = quantize(torch.randn(5, 600), "int4")
    whole = Quantized("int4", whole.codes, torch.rand(5, 3), whole.zeros[:, :3], 256)
    index = slice(1, 4), slice(*columns)
    part = whole[index]
    assert torch.equal(dequantize(part, torch.float32), dequantize(whole, torch.float32)[index])
    assert part.group == part.shape[1] or 128 % part.group == part.shape[1] % part.group == 0


@every_form
@pytest.mark.parametrize(("tokens", "inputs"), [(1, 4224), (1, 384), (5, 2176), (70, 128)])
def test_the_small_gemm_dequantizes_in_registers(bench, triton_kernels, form, tokens, inputs):
    matrix, x = random_matrix(bench, 22, inputs, form), bench.random(tokens, inputs)
    bias, scales = bench.random(22), bench.random(inputs)

    def run(function, dtype):
        norm = Norm(scales.to(dtype), 0.1) if tokens == 1 else None
        return function(x.to(dtype), Weights(matrix, bias.to(dtype)), norm, None)

    bench.assert_close(run(triton_kernels.linear, bench.dtype), run(linear, torch.float32))


@pytest.mark.parametrize(("inputs", "group"), [(44, None), (40, None), (40, 2), (40, 8)])
@pytest.mark.parametrize("scheme", ["int4", "codebook4"])
def test_one_token_takes_rows_and_groups_of_under_a_load(
    bench, triton_kernels, scheme, inputs, group
):
    form = scheme, group, True
    weights, x = Weights(random_matrix(bench, 22, inputs, form)), bench.random(1, inputs)
    got = triton_kernels.linear(x, weights, None, None)
    bench.assert_close(got, linear(x.float(), weights, None, None))


@pytest.mark.gpu
@pytest.mark.parametrize("form", [FORMS[0], *FORMS[6:]], ids=lambda form: form[0])
@pytest.mark.parametrize("outputs", [4096, 6144, 17000])
def test_the_tiles_of_large_matrices(triton_kernels, form, outputs):
    bench = Bench("cuda", torch.bfloat16)
    weights = Weights(random_matrix(bench, outputs, 4096, form))
    for x in (bench.random(1, 4096), bench.random(20, 4096)):
        got = triton_kernels.linear(x, weights, None, None)
        bench.assert_close(got, linear(x.float(), weights, None, None))


@every_form
def test_many_tokens_get_a_dequantized_matrix(bench, triton_kernels, form):
    weights, x = Weights(random_matrix(bench, 22, 640, form)), bench.random(300, 640)
    got = triton_kernels.linear(x, weights, None, None)
    bench.assert_close(got, linear(x.float(), weights, None, None))


def test_tokens_are_rounded_to_fp8_as_pytorch_rounds_them(bench):
    from twinpod_kernels.quantization import dequantize_triton

    every = torch.arange(127, device=bench.device).byte().view(FP8).float()
    ties = (every[1:] + every[:-1]) / 2
    values = torch.cat((every, ties, ties * 1.01, -ties * 0.99, -ties))
    x = torch.stack((values, values * 0)).to(bench.dtype)
    got, expected = dequantize_triton.quantize_tokens(x, None), quantize_tokens(x)
    assert torch.equal(dequantize(got, torch.float32), dequantize(expected, torch.float32))


def test_a_norm_is_fused_into_the_rounding(bench):
    """FP8 has three bits of mantissa."""
    from twinpod_kernels.quantization import dequantize_triton

    x, norm = bench.random(3, 200, scale=0.5), Norm(bench.random(200), 0.1)
    got, expected = dequantize_triton.quantize_tokens(x, norm), normalize(x.float(), norm, None)
    torch.testing.assert_close(got.scales, quantize_tokens(expected).scales)
    torch.testing.assert_close(dequantize(got, torch.float32), expected, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize(
    "form",
    [*FORMS[:6:3], FORMS[5], *FORMS[7:9], ("codebook4", 32, False)],
    ids=lambda form: form[0],
)
@pytest.mark.parametrize("tokens", [1, 3])
def test_experts_dequantize_in_registers(bench, triton_kernels, form, tokens):
    matrices = random_matrix(bench, 3 * 2 * 32, 96, form), random_matrix(bench, 3 * 96, 32, form)
    check_experts(bench, triton_kernels, tokens, *matrices)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 20, 40, 200, 800])
def test_experts_of_gpt_oss_in_each_tile(triton_kernels, tokens):
    bench = Bench("cuda", torch.bfloat16)
    matrices = (random_matrix(bench, 3 * rows, 2880, FORMS[7]) for rows in (5760, 2880))
    check_experts(bench, triton_kernels, tokens, *matrices)


@pytest.mark.gpu
@pytest.mark.parametrize("held", [None, range(3, 6)], ids=str)
@pytest.mark.parametrize("tokens", [5, 300])
def test_mxfp4_experts_that_are_smaller_than_a_tile(triton_kernels, tokens, held):
    bench = Bench("cuda", torch.bfloat16)
    sizes = (3 * 2 * 64, 192), (3 * 192, 64)
    matrices = (random_matrix(bench, *size, FORMS[7]) for size in sizes)
    check_experts(bench, triton_kernels, tokens, *matrices, held)


def scattered(matrix, experts=1):
    inputs = matrix.shape[1]
    columns = torch.stack([torch.randperm(inputs) for _ in range(experts)])
    return replace(matrix, order=InputOrder(columns.to(matrix.codes.device), inputs))


@pytest.mark.parametrize("form", [FORMS[3], FORMS[5], FORMS[6]], ids=str)
def test_ranks_shards_of_an_activation_order_have_one_shape(form):
    whole = scattered(random_matrix(Bench("cpu", torch.float32), 5, 384, form))
    shards = [whole[1:4, first : first + 96] for first in range(0, 384, 96)]
    joined = torch.cat([dequantize(shard, torch.float32) for shard in shards], 1)
    assert torch.equal(joined, dequantize(whole, torch.float32)[1:4])
    assert len({shard.codes.shape for shard in shards}) == 1


@pytest.mark.parametrize(("tokens", "inputs"), [(1, 256), (1, 128), (5, 128)])
def test_activations_are_gathered_into_the_columns_order(bench, triton_kernels, tokens, inputs):
    weights = Weights(scattered(random_matrix(bench, 22, 256, FORMS[6]))[:, :inputs])
    x, norm = bench.random(tokens, inputs), Norm(bench.random(inputs), 0.1)
    got = triton_kernels.linear(x, weights, norm, None)
    bench.assert_close(got, linear(x.float(), weights, Norm(norm.weight.float(), 0.1), None))


@pytest.mark.parametrize("held", [None, range(3, 6)], ids=str)
def test_each_expert_has_its_own_activation_order(bench, triton_kernels, held):
    matrices = (scattered(random_matrix(bench, 3 * rows, 64, FORMS[5]), 3) for rows in (128, 64))
    check_experts(bench, triton_kernels, 4, *matrices, held)


def check_experts(bench, triton_kernels, tokens, gate_up, down, held=None):
    """The matrices hold three."""
    experts, width = (
        Experts(Weights(gate_up), Weights(down), Routing(2, held=held)),
        gate_up.shape[1],
    )
    x, logits, stream = (
        bench.random(tokens, size) for size in (width, held.stop if held else 3, width)
    )
    expected = stream.to(torch.float32, copy=True)

    triton_kernels.mix_experts(x, None, logits, experts, stream)

    mix_experts(x.float(), None, logits.float(), experts, expected)
    bench.assert_close(stream, expected)
