import random
from dataclasses import replace

import pytest
import torch

from tests.kernels.batches import PAGE, make_step
from twinpod_kernels.attention.kv_cache import CacheScales
from twinpod_kernels.attention.reference import bidirectional_attention, paged_attention
from twinpod_kernels.attention.spec import AttentionSpec
from twinpod_kernels.attention.work import HeadShape, plan_attention
from twinpod_kernels.quantization.reference import FP8


@pytest.fixture
def check(bench, triton_kernels):
    def check(
        requests,
        decode_count=0,
        shared=(),
        heads=(4, 2, 32),
        window=None,
        padding=2,
        alibi=False,
        scales=None,
        images=(),
        **scoring,
    ):
        shape = HeadShape(*heads, bench.dtype.itemsize)
        step = make_step(bench, shape, requests, decode_count, shared, padding, window)
        pages = bench.random(*step.cache_shape)
        pages.movedim(3, 1)[unwritten_slots(step, requests)] = torch.nan
        queries = bench.random(len(step.slots), shape.heads, shape.head_size, scale=2)

        spec = AttentionSpec(window, alibi_heads=2 * shape.heads * alibi, first_head=shape.heads)
        spec, exact = replace(spec, **scoring), pages.float()
        if scales:
            pages, spec = pages.to(FP8).view(torch.uint8), replace(spec, cache_scales=scales)
            exact = pages.view(FP8).float() * exact.new_tensor(scales).view(2, 1, 1, 1)
        batch, last_visible = step.batch, step.batch.positions.clone()
        for first, end in images:  # among the step's tokens
            last_visible[first:end] = batch.positions[end - 1]
            batch, spec = replace(batch, last_visible=last_visible), replace(spec, sees_ahead=True)
        rest = batch, step.work, spec
        expected = paged_attention(queries.float(), step.cache(exact), *rest)
        if scales:
            bench.assert_close(paged_attention(queries, step.cache(pages), *rest), expected)
        for _ in range(2):  # the first run must leave the counters at zero
            got = triton_kernels.paged_attention(queries, step.cache(pages), *rest)
            bench.assert_close(got, expected)
        return step.work

    return check


def unwritten_slots(step, requests):
    """[pages, PAGE]"""
    unwritten = torch.ones(step.cache_shape[0], PAGE, dtype=torch.bool)
    for pages, (_, length) in zip(step.page_table.cpu(), requests, strict=True):
        slots = (pages[:, None] * PAGE + torch.arange(PAGE)).flatten()[:length]
        unwritten.view(-1)[slots] = False
    unwritten[step.unused_page] = True
    return unwritten


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("heads", [(4, 2, 32), (3, 1, 80), (2, 2, 128), (20, 1, 16), (2, 1, 256)])
def test_decoding_beside_whole_and_chunked_prompts(check, heads, window):
    check([(1, 1), (1, 130), (1, 64), (70, 70), (45, 200), (2, 17)], 3, heads=heads, window=window)


@pytest.mark.parametrize(("window", "parts"), [(None, 19), (600, 2), (50, 1)])
def test_a_long_context_is_split_by_the_keys_that_it_reads(check, window, parts):
    work = check([(1, 5), (1, 5000)], decode_count=2, window=window, padding=0)
    assert len(work.splits) == 1 + parts


@pytest.mark.parametrize(("window", "starts"), [(None, {0, 48, 608}), (200, {0, 48}), (50, {0})])
@pytest.mark.slow
def test_shared_prefixes_within_the_window_are_read_once(check, window, starts):
    first = [(1, 608 + own) for own in (0, 1, 30, 700)]
    second = [(1, 48 + own) for own in range(1, 71)]
    requests = [*first, *second, (1, 90), (20, 100)]
    work = check(requests, 75, shared=[(0, 4, 608), (4, 70, 48)], window=window)
    assert set(work.splits[:-2, 3].tolist()) == starts  # the splits start past them


def test_alibi_favours_near_keys_in_tiles_splits_and_shared_prefixes(check):
    check([(1, 330), (1, 700), (40, 90)], 2, [(0, 2, 320)], heads=(6, 3, 16), alibi=True)


@pytest.mark.parametrize("setting", ["scale", "soft_cap", "sinks", "relative_bias"])
def test_scores_can_be_scaled_capped_biased_and_drained_by_sinks(bench, check, setting):
    tensors = {"sinks": bench.random(4) + 5, "relative_bias": bench.random(4, 41, scale=3)}
    scoring = {setting: {"scale": 0.05, "soft_cap": 1.5, **tensors}[setting]}
    check([(1, 330), (1, 700), (40, 90)], 2, [(0, 2, 320)], heads=(4, 2, 64), **scoring)


@pytest.mark.parametrize("heads", [(4, 2, 256), (8, 1, 512)])
@pytest.mark.parametrize("scales", [None, CacheScales(0.7, 3.0)], ids=["wide", "fp8"])
def test_the_largest_heads_in_tiles_splits_and_shared_prefixes(check, heads, scales):
    check([(1, 130), (1, 700), (20, 90)], 2, [(0, 2, 128)], heads=heads, scales=scales)


@pytest.mark.parametrize("window", [None, 50])
def test_the_tokens_of_an_image_see_each_other_across_tiles(check, window):
    images = [(5, 100), (101, 110), (121, 130)]
    check([(1, 70), (120, 200), (20, 30)], 1, heads=(4, 2, 64), window=window, images=images)


def test_a_cache_in_fp8_is_read_with_its_scales(check):
    requests = [(1, 330), (1, 700), (40, 90)]
    check(requests, 2, [(0, 2, 320)], heads=(2, 1, 80), scales=CacheScales(0.7, 3.0))


@pytest.mark.slow
@pytest.mark.parametrize("scales", [None, CacheScales(0.7, 3.0)], ids=["wide", "fp8"])
def test_every_pipeline_gives_the_same_result(bench, check, scales):
    """Padding is what a larger graph adds, and the count of items picks the pipeline."""
    from twinpod_kernels.attention.pipelines import split_pipeline, tile_pipeline
    from twinpod_kernels.launch_triton import current_gpu

    heads, gpu = (8, 4, 128 if bench.on_gpu and bench.dtype.itemsize == 2 else 16), current_gpu()
    requests = [(1, 700), (1, 333), (1, 1500), (150, 290)]

    shared = [(0, 2, 320)]
    works = [check(requests, 3, shared, heads, padding=n, scales=scales) for n in (0, 100, 300)]

    shape, in_fp8 = HeadShape(*heads, bench.dtype.itemsize), scales is not None
    tiles = {tile_pipeline(shape, len(work.tiles), in_fp8, gpu) for work in works}
    splits = {split_pipeline(shape, len(work.splits), in_fp8, gpu) for work in works}
    assert (len(tiles), len(splits)) == ((2, 3) if gpu.has_large_smem else (1, 1))


@pytest.mark.parametrize("seed", range(3))
def test_random_steps(bench, check, seed):
    rng = random.Random(seed)
    most = 4000 if bench.on_gpu else 300
    prefix = PAGE * rng.randint(1, most // PAGE)
    group = [(1, prefix + rng.randint(1, most)) for _ in range(rng.randint(2, most // 40))]
    others = [(1, rng.randint(1, most)) for _ in range(rng.randint(0, most // 40))]
    chunks = [(count, count + rng.randint(0, most)) for count in rng.sample(range(2, most // 3), 2)]
    heads = (32, 8, 128) if bench.on_gpu else (4, 1, 16)
    check(group + others + chunks, len(group + others), [(0, len(group), prefix)], heads)


@pytest.mark.parametrize(("window", "reach"), [(None, 0), (20, 0), (None, 9)])
def test_packed_requests_attend_both_ways_within_themselves(bench, triton_kernels, window, reach):
    spec = AttentionSpec(window, relative_bias=bench.random(3, 2 * reach + 1) if reach else None)
    shape = HeadShape(3, 3, 32, bench.dtype.itemsize)
    step = make_step(bench, shape, [(n, n) for n in (1, 200, 7, 64)])
    together, rest = bench.random(272, 3, 3, 32), (step.batch, step.work, spec)

    got = triton_kernels.bidirectional_attention(*together.unbind(1), *rest)

    expected = bidirectional_attention(*together.float().unbind(1), *rest)
    bench.assert_close(got, expected)


@pytest.mark.parametrize("seed", range(50))
def test_the_work_stays_within_the_room_that_graphs_reserve(seed):
    rng = random.Random(seed)
    kv_heads = rng.choice([1, 3, 8, 32])
    shape = HeadShape(kv_heads * rng.choice([1, 4, 7]), kv_heads, 128, 2)
    shared, lengths = [], []
    for _ in range(rng.randint(1, 6)):
        members, length = rng.randint(2, 90), PAGE * rng.randint(1, 2000)
        shared.append((len(lengths), members, length))
        lengths += [length + int(rng.paretovariate(0.7)) for _ in range(members)]

    work = plan_attention([1] * len(lengths), lengths, len(lengths), shared, shape)

    assert len(work.splits) <= len(lengths) + shape.spare_splits(len(lengths))
    shared_partials = (work.splits[:, 4] + work.splits[:, 5]).max()
    assert shared_partials + len(work.splits) <= shape.partial_count(len(work.splits))


def test_a_long_context_among_many_short_ones_is_cut_to_their_size():
    lengths = [7000, *[1000] * 99]
    splits = plan_attention([1] * 100, lengths, 100, (), HeadShape(32, 8, 128, 2)).splits
    assert max(lengths[token] / parts for token, _, parts, *_ in splits) < 1500
    assert len(splits) < 110


@pytest.mark.parametrize("length", range(30_000, 30_004))
def test_long_contexts_of_one_length_use_every_share(length):
    shape = HeadShape(32, 8, 128, 2)
    assert len(plan_attention([1] * 8, [length] * 8, 8, (), shape).splits) == shape.spare_splits(8)
