from dataclasses import replace

import pytest
import torch

from tests.kernels.attention.test_attention import unwritten_slots
from tests.kernels.batches import make_step
from twinpod_kernels.attention.kv_cache import CacheScales
from twinpod_kernels.attention.work import LatentShape
from twinpod_kernels.latent.reference import LatentOperands, latent_attention, write_latents
from twinpod_kernels.lora.reference import LoraWeights
from twinpod_kernels.norm import Norm
from twinpod_kernels.quantization.reference import FP8

# heads, nope, rope, value, rank
SMALL = 3, 24, 8, 20, 40
GLM, DEEPSEEK, MISTRAL = (20, 192, 64, 256, 512), (128, 128, 64, 128, 512), (32, 64, 64, 128, 256)
QUERY_RANK = 48


def make_layer(bench, sizes, **more):
    heads, nope, rope, value, rank = sizes
    angles = torch.randn(4096, rope // 2, device=bench.device)
    layer = LatentOperands(
        up=bench.random(heads, nope + value, rank, scale=rank**-0.5),
        nope_size=nope,
        norm=Norm(1 + bench.random(rank, scale=0.1), 1e-6),
        query_norm=Norm(1 + bench.random(QUERY_RANK, scale=0.1), 1e-6),
        rope_table=torch.cat((angles.cos(), angles.sin()), 1),
        interleaved=True,
        scale=(nope + rope) ** -0.5,
    )
    return replace(layer, **more)


def make_lora(bench, layer):
    """Three adapters, of which the last leaves this layer alone."""
    outputs, ranks = layer.up[:, :, 0].numel(), [20, 3, 0]
    a = bench.random(3, 1, 32, layer.rank, scale=layer.rank**-0.5)
    b = bench.random(3, outputs, 32, scale=0.2)
    for slot, rank in enumerate(ranks):
        a[slot, :, rank:], b[slot, :, rank:] = torch.nan, torch.nan
    return LoraWeights(a, b, bench.ints(ranks)[:, None], bench.ints([0, outputs]), outputs)


@pytest.fixture
def check(bench, triton_kernels):
    def check(requests, decode_count, shared=(), sizes=SMALL, in_fp8=False, adapters=None, **more):
        heads, nope, rope, _, rank = sizes
        layer = make_layer(bench, sizes, **more)
        shape = LatentShape(heads, 1, rank + rope, bench.dtype.itemsize)
        step = make_step(bench, shape, requests, decode_count, shared, padding=2)
        if adapters:
            slots = bench.ints(adapters)[step.batch.rows]
            step = replace(step, batch=replace(step.batch, adapters=slots))
            layer = replace(layer, lora=make_lora(bench, layer))
        pages = bench.random(*step.cache_shape)[:, :1]
        pages.movedim(3, 1)[unwritten_slots(step, requests)] = torch.nan
        cache = step.cache(pages.to(FP8).view(torch.uint8) if in_fp8 else pages)
        projected = bench.random(len(step.slots), QUERY_RANK + rank + rope)
        queries = bench.random(len(step.slots), heads, nope + rope)

        own = triton_kernels.write_latents(projected, layer, cache, step.batch)
        got = triton_kernels.latent_attention(queries, own, layer, cache, step.batch, step.work)

        lora = layer.lora and replace(layer.lora, a=layer.lora.a.float(), b=layer.lora.b.float())
        exact = replace(layer, up=layer.up.float(), lora=lora)
        held = cache if in_fp8 else step.cache(cache.pages.float())
        expected = latent_attention(queries.float(), own, exact, held, step.batch, step.work)
        bench.assert_close(got.flatten(1), expected.flatten(1))
        return step.work

    return check


@pytest.mark.parametrize("in_fp8", [False, True], ids=["wide", "fp8"])
@pytest.mark.parametrize("interleaved", [True, False])
def test_latents_are_normalized_rotated_and_cached(bench, triton_kernels, interleaved, in_fp8):
    layer = make_layer(bench, SMALL, interleaved=interleaved, cache_scales=CacheScales(0.5, 2.0))
    if not interleaved:
        layer = replace(layer, query_norm=None)
    step = make_step(bench, LatentShape(3, 1, 48, 4), [(1, 30), (5, 19)], 1)
    blank, projected = bench.random(*step.cache_shape)[:, :1], bench.random(6, QUERY_RANK + 48)
    ours, exact = (
        step.cache(blank.to(FP8).view(torch.uint8) if in_fp8 else each)
        for each in (blank, blank.to(torch.float32, copy=True))
    )

    got = triton_kernels.write_latents(projected, layer, ours, step.batch)

    expected = write_latents(projected.float(), layer, exact, step.batch)
    for part, wanted in zip(got, expected, strict=True):
        bench.assert_close(part, wanted)
    if in_fp8:
        assert torch.equal(ours.pages, exact.pages)
    else:
        bench.assert_close(ours.pages.flatten(0, 3), exact.pages.flatten(0, 3))


def test_decoding_beside_whole_and_chunked_prompts(check):
    check([(1, 1), (1, 130), (1, 64), (20, 20), (9, 70), (2, 17)], 3)


def test_a_long_context_is_split_and_merged(check):
    work = check([(1, 5), (1, 1300)], 2, sizes=(5, 16, 16, 16, 16), interleaved=False)
    assert len(work.splits) - 2 == 1 + 20


def test_a_shared_prefix_is_read_once_from_a_cache_in_fp8(bench, check):
    scaling = {"query_scales": 1 + bench.random(4096, 1, 1, scale=0.1)}
    requests, scales = [(1, 161), (1, 300), (1, 170), (1, 40), (9, 30)], CacheScales(0.7, 1.5)
    work = check(requests, 4, [(0, 3, 160)], in_fp8=True, cache_scales=scales, **scaling)
    assert set(work.splits[:-2, 3].tolist()) == {0, 160}


def test_a_long_step_expands_its_own_tokens_and_absorbs_the_earlier(bench, check, monkeypatch):
    monkeypatch.setattr("twinpod_kernels.latent.dispatch_triton.EXPANDS_FROM_TOKENS", 100)
    requests = [(1, 70), (1, 90), (1, 1), (10, 55), (135, 135), (3, 4)]
    scaling = {"query_scales": 1 + bench.random(4096, 1, 1, scale=0.1)}
    check(requests, 3, [(0, 2, 64)], sizes=(2, *SMALL[1:]), **scaling)


@pytest.mark.parametrize("expands_from", [1, 512], ids=["expanded", "absorbed"])
def test_adapters_change_the_up_projections(check, monkeypatch, expands_from):
    monkeypatch.setattr("twinpod_kernels.latent.dispatch_triton.EXPANDS_FROM_TOKENS", expands_from)
    requests = [(1, 9), (1, 20), (1, 7), (4, 11), (3, 3)]
    check(requests, 3, sizes=(2, *SMALL[1:]), adapters=[0, -1, 2, 1, 0])


@pytest.mark.parametrize("sizes", [GLM, DEEPSEEK, MISTRAL], ids=["glm", "deepseek", "mistral"])
def test_the_published_sizes_in_both_forms(bench, check, sizes):
    if bench.dtype != torch.bfloat16:
        pytest.skip("they are for the GPU, in the dtype that they are served in")
    decoding = [(1, 700), (1, 333), (1, 3000)]
    for prompts in ([], [(150, 290)], [(400, 400), (300, 1000)]):
        check(decoding + prompts, 3, [(0, 2, 320)], sizes)
    scaling = {"query_scales": 1 + bench.random(4096, 1, 1, scale=0.1), "interleaved": False}
    check([(1, 9), (3, 3), (700, 700), (65, 200), (2, 70)], 1, (), sizes, **scaling)
