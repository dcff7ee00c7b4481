"""The batch-invariant Triton kernels: near their PyTorch forms, and equal to themselves."""

import random
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from tests.kernels.batches import PAGE, make_step
from tests.kernels.tensor_cores import summing_in_order
from twinpod_kernels.attention.kv_cache import CacheScales
from twinpod_kernels.attention.reference import paged_attention
from twinpod_kernels.attention.segments import SegmentCutter
from twinpod_kernels.attention.spec import AttentionSpec, WorkList
from twinpod_kernels.attention.work import HeadShape, plan_attention
from twinpod_kernels.batch import Batch
from twinpod_kernels.linear.epilogue import Float32, Gate, Gelu, HeadNorms, RopeAndCache
from twinpod_kernels.linear.reference import Weights, linear
from twinpod_kernels.lora.reference import LoraWeights
from twinpod_kernels.moe.reference import Experts, Routing, mix_experts
from twinpod_kernels.norm import Norm
from twinpod_kernels.quantization.reference import FP8, quantize
from twinpod_kernels.sampling.logprobs import stable_top_k

pytest.importorskip("triton")
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def kernels(bench):
    """The interpreter passes for a small Hopper."""
    from twinpod_kernels.invariant import dispatch_triton

    gpu = dispatch_triton.current_gpu()
    gpu = gpu if bench.on_gpu else replace(gpu, is_hopper=True, multiprocessors=16)
    with summing_in_order(), patch.object(dispatch_triton, "current_gpu", return_value=gpu):
        yield dispatch_triton.invariant_triton_kernels()


def step_sizes(bench):
    """One for each tile."""
    return (1, 16, 17, 64, 65, 200, 300, 700, 3000) if bench.on_gpu else (1, 17, 70)


def assert_same_in_any_step(bench, compute):
    """`compute(count)` gives the results of the first so many tokens. Give those of all."""
    *fewer, most = map(compute, step_sizes(bench))
    for results in fewer:
        assert torch.equal(results, most[: len(results)])
    return most


@pytest.mark.parametrize(
    ("scheme", "epilogue"),
    [(None, Gate()), slow(None, Float32()), slow("fp8", None), slow("int4", Gelu())],
)
@pytest.mark.parametrize("inputs", [128, slow(2048)])
def test_a_product_is_the_same_in_any_step_fused_or_not(bench, kernels, scheme, epilogue, inputs):
    outputs = 4096 if bench.on_gpu else 256
    x, norm = bench.random(step_sizes(bench)[-1], inputs), Norm(bench.random(inputs), 0.1)
    matrix = bench.random(outputs, inputs, scale=inputs**-0.5)
    weights = Weights(quantize(matrix, scheme) if scheme else matrix, bench.random(outputs))

    got = assert_same_in_any_step(bench, lambda n: kernels.linear(x[:n], weights, norm, epilogue))

    exact = linear(x.float(), replace(weights, bias=weights.bias.float()), norm, epilogue)
    bench.assert_close(got.to(bench.dtype), exact)
    if isinstance(epilogue, Gate | Gelu):
        assert torch.equal(got, kernels.finish(epilogue, kernels.linear(x, weights, norm, None)))


@pytest.mark.slow
@pytest.mark.parametrize("has_norms", [False, True])
def test_rope_is_the_same_in_any_step(bench, kernels, has_norms):
    count, shape = step_sizes(bench)[-1], HeadShape(2, 1, 64, bench.dtype.itemsize)
    step, x = make_step(bench, shape, [(count, count)]), bench.random(count, 256)
    weights, table = Weights(bench.random(256, 256, scale=0.06)), bench.random(count, 64).float()
    norms = HeadNorms(bench.random(64), bench.random(64), 1e-6) if has_norms else None

    def queries_keys_and_values(n):
        cache = step.cache(bench.random(*step.cache_shape))
        rope = RopeAndCache(table, step.batch.positions, cache, norms=norms)
        queries, slots = kernels.linear(x[:n], weights, None, rope), step.slots[:n]
        written = cache.pages[slots // PAGE, :, :, slots % PAGE]
        return torch.cat((queries.flatten(1), written.flatten(1)), 1)

    assert_same_in_any_step(bench, queries_keys_and_values)


@pytest.mark.parametrize("scheme", [None, slow("fp8")])
def test_experts_are_the_same_in_any_step(bench, kernels, scheme):
    count, width = step_sizes(bench)[-1], 512 if bench.on_gpu else 32
    x, logits = bench.random(count, width), bench.random(count, 3).float()

    def stack(outputs):
        matrices = bench.random(3 * outputs, width, scale=width**-0.5)
        return Weights(
            quantize(matrices, scheme) if scheme else matrices, bench.random(3 * outputs)
        )

    experts = Experts(stack(2 * width), stack(width), Routing(2))

    def mixed(n):
        kernels.mix_experts(x[:n], None, logits[:n], experts, stream := x[:n].clone())
        return stream

    wide = (replace(w, bias=w.bias.float()) for w in (experts.gate_up, experts.down))
    mix_experts(x.float(), None, logits, Experts(*wide, Routing(2)), exact := x.float().clone())
    bench.assert_close(assert_same_in_any_step(bench, mixed), exact)


def test_an_adapter_adds_the_same_in_any_step(bench, kernels):
    x, slots = bench.random(600, 512), bench.ints([0, 1, -1] * 200)
    matrices = bench.random(2, 1, 16, 512, scale=0.05), bench.random(2, 32, 16)
    lora = LoraWeights(*matrices, bench.ints([[16], [5]]), bench.ints([0, 32]), 32)
    outs = [x.new_zeros(count, 32) for count in (2, 100, 600)]
    for out in outs:
        kernels.add_lora(out, x[: len(out)].clone(), lora, slots)
    assert all(out[:2].all() and torch.equal(out, outs[-1][: len(out)]) for out in outs)


@pytest.mark.parametrize(
    ("length", "window", "in_fp8"),
    [
        (1040, None, False),
        (1040, 300, False),
        slow(1040, 1100, True),
        slow(9230, None, False),
    ],
)
def test_attention_is_the_same_in_a_tile_in_splits_and_past_a_shared_prefix(
    bench, kernels, length, window, in_fp8
):
    """The last 30 tokens of one request, which cross a cut, attend in each of these ways."""
    shape = HeadShape(*(32, 8, 128) if bench.on_gpu else (2, 1, 16), bench.dtype.itemsize)
    step = make_step(bench, shape, [(30, length)], window=window)
    pages, queries = bench.random(*step.cache_shape), bench.random(30, shape.heads, shape.head_size)
    pages[step.unused_page] = torch.nan
    cache = step.cache(pages.to(FP8).view(torch.uint8) if in_fp8 else pages)
    spec = AttentionSpec(window, cache_scales=CacheScales(0.7, 3), sinks=bench.random(shape.heads))

    def attend(tokens, counts, lengths, decoding, shared=(), padding=0):
        work = plan_attention(counts, lengths, decoding, shared, shape, window, SegmentCutter)
        items = (bench.ints(each) for each in (work.tiles, work.splits))
        padded = WorkList(*(torch.nn.functional.pad(i, (0, 0, 0, padding)) for i in items))
        batch = Batch(rows=step.batch.rows[tokens], positions=step.batch.positions[tokens])
        return kernels.paged_attention(queries[tokens], cache, batch, padded, spec)

    whole = attend([*range(30)], [30], [length], 0)
    exact = replace(cache, pages=cache.pages if in_fp8 else cache.pages.float())
    bench.assert_close(whole, paged_attention(queries.float(), exact, step.batch, step.work, spec))
    assert torch.equal(attend([20, 21], [2], [length - 8], 0), whole[20:22])
    assert torch.equal(attend([29], [1], [length], 1), whole[29:])
    # As for drafts, the first token's length is too high.
    pair, prefix = ([0, 29], [1, 1], [length] * 2, 2), [(0, 2, (length - 30) // PAGE * PAGE)]
    for padding in (0, 100, 300) if bench.on_gpu else (1,):
        assert torch.equal(attend(*pair, padding=padding), whole[[0, 29]])
        assert torch.equal(attend(*pair, prefix, padding), whole[[0, 29]])


@pytest.mark.parametrize("window", [None, 5000])
@pytest.mark.parametrize("seed", range(20))
def test_segments_stay_within_the_room_that_graphs_reserve(seed, window):
    rng = random.Random(seed)
    shape, shared, lengths = HeadShape(32, rng.choice([1, 8, 32]), 128, 2), [], []
    for _ in range(rng.randint(1, 6)):
        members, length = rng.randint(2, rng.choice([3, 90])), PAGE * rng.randint(1, 2000)
        shared.append((len(lengths), members, length))
        lengths += [length + int(rng.paretovariate(0.7)) for _ in range(members)]

    count = len(lengths)
    splits = plan_attention(
        [1] * count, lengths, count, shared, shape, window, SegmentCutter
    ).splits

    assert len(splits) <= count + shape.spare_splits(count)
    assert (splits[:, 4] + splits[:, 5]).max() + len(splits) <= shape.partial_count(len(splits))


def test_one_long_context_is_spread_over_the_gpu():
    shape = HeadShape(32, 8, 128, 2)
    splits = plan_attention([1], [131_000], 1, (), shape, None, SegmentCutter).splits
    assert torch.tensor([*splits[:, 3], 131_000]).diff().max() < 131_000 / 12


def test_log_softmax_is_the_same_at_any_address(bench, kernels):
    logits = bench.random(3, 10_001, scale=4)
    logits[:, 5] = -torch.inf
    got = kernels.log_softmax(logits)
    assert torch.equal(got[1:], kernels.log_softmax(logits[1:].clone()))
    torch.testing.assert_close(got, logits.float().log_softmax(1))


def test_tied_alternatives_come_by_their_ids(bench):
    logprobs = bench.random(4, 3000).round().float().log_softmax(1)
    expected = logprobs.sort(descending=True, stable=True)
    values, ids = stable_top_k(logprobs, 20)
    assert torch.equal(ids, expected.indices[:, :20])
    assert torch.equal(values, expected.values[:, :20])
