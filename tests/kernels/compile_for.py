"""Compiles a model's kernels for a GPU that need not be here. Prints a line of JSON for each.

python -m tests.kernels.compile_for ARCHITECTURE SHARED_BYTES DTYPE LAUNCHES [invariant]
"""

import json
import re
import sys
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.batches import make_step
from tests.kernels.conftest import Bench
from tests.kernels.latent.test_latent_attention import DEEPSEEK, GLM, QUERY_RANK, make_layer
from tests.kernels.recurrent.test_recurrent import NEMOTRON, QWEN, make_cache, make_work
from twinpod_kernels.attention.kv_cache import CacheScales
from twinpod_kernels.attention.spec import AttentionSpec
from twinpod_kernels.attention.work import HeadShape, LatentShape
from twinpod_kernels.invariant.dispatch_triton import invariant_triton_kernels
from twinpod_kernels.kernel_set import triton_kernels
from twinpod_kernels.linear.epilogue import (
    Float32,
    Gate,
    Gelu,
    HeadNorms,
    Residual,
    RopeAndCache,
    SquaredRelu,
)
from twinpod_kernels.linear.reference import Weights
from twinpod_kernels.lora.reference import LoraWeights
from twinpod_kernels.moe.reference import Experts, Routing
from twinpod_kernels.norm import Norm, PostNorm
from twinpod_kernels.quantization.dequantize_triton import quantize_tokens
from twinpod_kernels.quantization.reference import BITS, FP4_GROUPS, Quantized, quantize
from twinpod_kernels.recurrent.gates import GatedNorm
from twinpod_kernels.recurrent.reference import Convolution, Recurrence


def pretend(architecture, shared_bytes):
    """NVIDIA's architectures are numbers, and AMD's are names."""
    is_amd = architecture.startswith("gfx")
    target = (
        GPUTarget("hip", architecture, 64) if is_amd else GPUTarget("cuda", int(architecture), 32)
    )
    properties = {"multiprocessor_count": 108, "max_shared_mem": shared_bytes}
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)


def launch_a_few(kernels, dtype):
    """Attention for a decode and a prefill, and one small GEMM, at Mistral 7B's sizes."""
    bench, shape = Bench("cpu", dtype), HeadShape(32, 8, 128, dtype.itemsize)

    def empty(*size):
        return torch.empty(size, dtype=dtype)

    step = make_step(bench, shape, [(1, 600), (40, 40)], 1)
    kernels.paged_attention(
        empty(41, 32, 128),
        step.cache(empty(*step.cache_shape)),
        step.batch,
        step.work,
        AttentionSpec(),
    )
    kernels.linear(empty(1, 4096), Weights(empty(28672, 4096)), Norm(empty(4096), 1e-5), Gate())


def launch_dequantizing(kernels, dtype):
    """The products whose weights reach the tensor cores in registers."""
    x, logits = torch.empty(32, 256, dtype=dtype), torch.empty(32, 2)
    int4, nvfp4, mxfp4 = (
        Weights(quantize(torch.ones(1024, 256), scheme)) for scheme in ("int4", "nvfp4", "mxfp4")
    )
    kernels.linear(x, int4, None, None)
    for up in (nvfp4, mxfp4):
        down = Weights(up.matrix[:512, :])
        kernels.mix_experts(x, None, logits, Experts(up, down, Routing(1)), x)


def launch_everything(kernels, dtype):
    """The sizes are Mistral 7B's. Tensors are left unwritten, so they take no memory."""
    bench, shape = Bench("cpu", dtype), HeadShape(32, 8, 128, dtype.itemsize)

    def empty(*size):
        return torch.empty(size, dtype=dtype)

    norm = Norm(empty(4096), 1e-5)
    for tokens in (1, 32, 64, 300):
        step = make_step(bench, shape, [(1, 600), (40, 40)], 1, padding=tokens)
        x, cache = empty(tokens, 4096), step.cache(empty(*step.cache_shape))
        rope = RopeAndCache(torch.empty(600, 128), step.batch.positions, cache)
        kernels.paged_attention(
            empty(41, 32, 128),
            cache,
            step.batch,
            step.work,
            AttentionSpec(None, 32 * (tokens == 1)),
        )
        kernels.write_cache(empty(41, 16, 128), cache, CacheScales())
        if tokens in (32, 300):
            ranks, bounds = bench.ints([[16] * 3] * 8), bench.ints([0, 4096, 5120, 6144])
            update = LoraWeights(empty(8, 3, 64, 4096), empty(8, 6144, 64), ranks, bounds, 4096)
            kernels.add_lora(empty(tokens, 6144), x, update, bench.ints([0] * tokens))
        if tokens <= 64:
            kernels.linear(empty(tokens, 14336), Weights(empty(4096, 14336)), None, Residual(x))
        kernels.linear(x, Weights(empty(6144, 4096)), norm, rope)
        normed = replace(rope, norms=HeadNorms(empty(128), empty(128), 1e-6))
        kernels.linear(empty(tokens, 64), Weights(empty(6144, 64)), None, normed)
        kernels.linear(x, Weights(empty(28672 if tokens <= 64 else 32, 4096)), norm, Gate())
    experts = Experts(Weights(empty(2 * 28672, 4096)), Weights(empty(2 * 4096, 14336)), Routing(1))
    for tokens in (1, 32, 64, 300):
        kernels.mix_experts(
            empty(tokens, 4096), None, empty(tokens, 2), experts, empty(tokens, 4096)
        )
    routing = Routing(2, scoring="sigmoid", groups=4, top_groups=2, bias=torch.empty(16))
    biased = (Weights(empty(16 * rows, 256), empty(16 * rows)) for rows in (512, 256))
    experts = Experts(*biased, routing, Gate("gelu", limit=7.0, offset=1.0))
    for tokens in (1, 32):
        x = empty(tokens, 256)
        logits = kernels.linear(x, Weights(empty(16, 256)), None, Float32())
        kernels.mix_experts(x, Norm(empty(256), 1e-5), logits, experts, x)
    for tokens in (65, 100, 250, 300, 2000):
        kernels.linear(empty(tokens, 16), Weights(empty(6144, 16)), None, Gate())
    launch_quantized(kernels, bench, empty)
    kernels.sample(empty(1, 131072), bench.ints([[0] * 6]), bench.ints([0]))
    kernels.log_softmax(empty(1, 131072))


def launch_latent(kernels, dtype, sizes=GLM, cache_dtype=None):
    bench, (heads, nope, rope, _, rank) = Bench("cpu", dtype), sizes
    layer, shape = make_layer(bench, sizes), LatentShape(heads, 1, rank + rope, dtype.itemsize)
    for prompts in ([], [(40, 40)], [(600, 600)]):
        step = make_step(bench, shape, [(1, 600), *prompts], 1)
        cache = step.cache(torch.empty(step.cache_shape, dtype=cache_dtype or dtype)[:, :1])
        projected = torch.empty(len(step.slots), QUERY_RANK + rank + rope, dtype=dtype)
        queries = projected.new_empty(len(projected), heads, nope + rope)
        own = kernels.write_latents(projected, layer, cache, step.batch)
        kernels.latent_attention(queries, own, layer, cache, step.batch, step.work)


def launch_gemma_4(kernels, dtype):
    """Its two shapes of heads, with and without an image, and its norms."""
    bench = Bench("cpu", dtype)

    def empty(*size):
        return torch.empty(size, dtype=dtype)

    for kv_heads, size, window in ((8, 256, 1024), (2, 512, None)):
        shape, spec = HeadShape(16, kv_heads, size, dtype.itemsize), AttentionSpec(window)
        for padding, cache_dtype in product((0, 300), (dtype, torch.uint8)):
            step = make_step(bench, shape, [(1, 600), (40, 40)], 1, padding=padding)
            cache = step.cache(torch.empty(step.cache_shape, dtype=cache_dtype))
            kernels.paged_attention(empty(41, 16, size), cache, step.batch, step.work, spec)
        batch, spec = step.batch, replace(spec, sees_ahead=True)
        batch, cache = (
            replace(batch, last_visible=batch.positions),
            step.cache(empty(*step.cache_shape)),
        )
        kernels.paged_attention(empty(41, 16, size), cache, batch, step.work, spec)
        norms = HeadNorms(empty(size), empty(size), 1e-6, normalizes_values=True)
        rope = RopeAndCache(torch.empty(600, size), batch.positions, cache, norms=norms)
        for tokens in (1, 2000):
            for heads, each in (
                (16 + 2 * kv_heads, rope),
                (16, replace(rope, has_only_queries=True)),
            ):
                kernels.linear(empty(tokens, 64), Weights(empty(heads * size, 64)), None, each)
    x, norm = empty(3, 2816), Norm(torch.empty(2816), 1e-6)
    kernels.add_normalized(x, [x], PostNorm(norm, next_norms=[norm] * 3))
    kernels.add_normalized(x, [x, x], PostNorm(norm, [norm] * 2, empty(1)))
    kernels.linear(x[:1], Weights(empty(8192, 2816)), norm, None)


def launch_hybrids(kernels, dtype):
    """The recurrent layers of Qwen3.5 and Nemotron, keys of 256, and Nemotron 3's experts."""
    bench, decoding, prompt = Bench("cpu", dtype), (1, [(1, 1)]), (0, [(70, 2)])

    def empty(*size):
        return torch.empty(size, dtype=dtype)

    work, _ = make_work(bench, [decoding], [prompt])
    for shape in (QWEN, QWEN._replace(heads=48), NEMOTRON, NEMOTRON._replace(key_size=256)):
        heads, channels, values = shape.heads, sum(shape.widths), shape.widths[2]
        cache, is_mamba = (
            make_cache(bench, shape.key_size * shape.value_size, 2),
            shape.value_size == 64,
        )
        qkv, gate = empty(71, channels + values).split([channels, values], 1)
        convolution = Convolution(empty(4, channels), empty(channels) if is_mamba else None)
        qkv = kernels.causal_convolution(qkv, convolution, cache, work)
        recurrence = Recurrence(shape, *(torch.empty(heads) for _ in range(2 + is_mamba)))
        betas, steps = empty(71, 2 * heads).chunk(2, 1)
        out = kernels.scan(qkv, steps, None if is_mamba else betas, recurrence, cache, work)
        norm = GatedNorm(
            empty(values if is_mamba else 128), 1e-6, 512 if is_mamba else 128, is_mamba
        )
        kernels.gated_norm(out, gate, norm)
    kernels.sigmoid_gate(out, gate)
    kernels.copy_states(cache.memory, bench.ints([1]), bench.ints([2]))
    matrices = Weights(empty(2 * 1856, 2688)), Weights(empty(2 * 2688, 1856))
    for x in (empty(1, 2688), empty(32, 2688)):
        kernels.mix_experts(
            x, None, empty(len(x), 2), Experts(*matrices, Routing(1), SquaredRelu()), x
        )


def launch_encoders(kernels, dtype):
    """ModernBERT's local attention, MPNet's and T5's bias and BERT's activation, at base sizes."""
    bench, shape = Bench("cpu", dtype), HeadShape(12, 12, 64, dtype.itemsize)

    def empty(*size):
        return torch.empty(size, dtype=dtype)

    for count in (1, 64):
        step, qkv = make_step(bench, shape, [(300, 300)] * count), empty(300 * count, 3, 12, 64)
        for spec in (AttentionSpec(65), AttentionSpec(relative_bias=empty(12, 257))):
            kernels.bidirectional_attention(*qkv.unbind(1), step.batch, step.work, spec)
    step = make_step(bench, shape, [(1, 600), (40, 40)], 1)
    cache, spec = step.cache(empty(*step.cache_shape)), replace(spec, scale=1.0)
    kernels.paged_attention(empty(41, 12, 64), cache, step.batch, step.work, spec)
    for tokens in (16, 2000):
        kernels.linear(empty(tokens, 768), Weights(empty(3072, 768), empty(3072)), None, Gelu())


def launch_quantized(kernels, bench, empty):
    def matrix(outputs, inputs, scheme, group):
        codes = torch.empty(outputs, inputs * BITS[scheme] // 8, dtype=torch.uint8)
        scales = torch.empty(outputs, inputs // group)
        if scheme in FP4_GROUPS:
            factors = torch.empty(outputs, 1) if scheme == "nvfp4" else None
            return Weights(Quantized(scheme, codes, scales.byte(), None, group, factors))
        zeros = scales.byte() if scheme == "int4" else None
        codebook = torch.empty(16) if scheme == "codebook4" else None
        return Weights(Quantized(scheme, codes, scales, zeros, group, codebook=codebook))

    shape, scales = HeadShape(32, 8, 128, bench.dtype.itemsize), CacheScales(0.5, 2.0)
    for tokens in (1, 32, 300):
        step = make_step(bench, shape, [(1, 600), (40, 40)], 1, padding=tokens)
        x, cache = empty(tokens, 4096), step.cache(torch.empty(step.cache_shape, dtype=torch.uint8))
        kernels.paged_attention(
            empty(41, 32, 128), cache, step.batch, step.work, AttentionSpec(cache_scales=scales)
        )
        rope = RopeAndCache(torch.empty(600, 128), step.batch.positions, cache, scales)
        for form in (
            ("fp8", 4096),
            ("fp8", 128),
            ("int8", 4096),
            ("int4", 128),
            ("codebook4", 64),
            *FP4_GROUPS.items(),
        ):
            outputs, epilogue = (6144, rope) if tokens <= 64 else (16, None)
            kernels.linear(x, matrix(outputs, 4096, *form), None, epilogue)
            if tokens <= 64:
                kernels.linear(x, matrix(4096, 4096, *form), None, Residual(x))
            experts = Experts(
                matrix(2 * 8192, 4096, *form), matrix(2 * 4096, 4096, *form), Routing(1)
            )
            kernels.mix_experts(x, None, empty(tokens, 2), experts, empty(tokens, 4096))
    quantize_tokens(empty(300, 14336), None)


def describe(kernel):
    ptx = kernel.asm.get("ptx", "")
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "is_chained": "griddepcontrol" in ptx,
        # PTX may fuse a product and a sum unless they name their rounding.
        "may_contract": bool(re.search(r"\b(mul|add|sub)\.f32", ptx)),
        # Triton may reuse the registers of an operand while the tensor cores still read them.
        "leaves_a_product_running": "pendings = 1" in kernel.asm["ttgir"],
        # With more than two adjacent inputs of 16 bits in a thread, `mma` takes them out of order.
        "permutes": bool(
            re.search(r"x(f16|bf16), #ttg.dot_op<[^>]*kWidth = [48]", kernel.asm["ttgir"])
        ),
    }


if __name__ == "__main__":
    pretend(sys.argv[1], int(sys.argv[2]))
    launches = {
        "a_few": launch_a_few,
        "dequantizing": launch_dequantizing,
        "everything": launch_everything,
        "latent": lambda *given: [launch_latent(*given, sizes) for sizes in (GLM, DEEPSEEK)],
        "gemma_4": launch_gemma_4,
        "encoders": launch_encoders,
        "hybrids": launch_hybrids,
    }
    kernels = invariant_triton_kernels() if "invariant" in sys.argv else triton_kernels()
    with kernels.compiling() as compiled:
        launches[sys.argv[4]](kernels, getattr(torch, sys.argv[3]))
    for kernel in {k.result() if hasattr(k, "result") else k for k in compiled}:
        print(json.dumps(describe(kernel)))
