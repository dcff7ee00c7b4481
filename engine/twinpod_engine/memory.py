"""Decides where weights go, how many pages the KV cache gets, and so how long a context can be."""

from collections.abc import Callable, Mapping

import psutil
import torch

from twinpod_engine.errors import StartError
from twinpod_engine.layers.matrix import Matrix
from twinpod_engine.options import EngineOptions
from twinpod_engine.scheduling.pages import PagePool

GIB = 2**30
# What the largest step does not show: the CUDA graphs, the kernels' code and cuBLAS's workspaces.
_GPU_RESERVE = GIB


def place_weights(
    sizes: Mapping[Matrix, int], options: EngineOptions, device: torch.device
) -> None:
    """Call this before any is loaded. Raises StartError if they cannot fit."""
    if options.cpu_offload_gb and device.type == "cpu":
        raise StartError("--cpu-offload-gb needs a GPU; on a CPU all weights are there already")
    allowed, offloaded = options.cpu_offload_gb * GIB, 0
    for layer, size in sizes.items():
        if layer.is_bulk and offloaded + size <= allowed:
            layer.storage.is_offloaded = True
            offloaded += size
    _check_weights_fit(offloaded, torch.device("cpu"))
    _check_weights_fit(sum(sizes.values()) - offloaded, device)


def _check_weights_fit(weight_bytes: int, device: torch.device) -> None:
    if device.type == "cuda":
        free, kind = torch.cuda.mem_get_info(device)[0], "GPU memory"
    else:
        free, kind = psutil.virtual_memory().available, "memory"
    if weight_bytes > free:
        raise StartError(
            f"the weights take {weight_bytes / GIB:.1f} GiB, "
            f"but only {free / GIB:.1f} GiB of {kind} is free"
        )


def count_pages(
    options: EngineOptions, device: torch.device, page_bytes: int, largest_step: Callable[[], None]
) -> int:
    """Call this with everything but the KV cache allocated."""
    if device.type == "cpu":
        return _cpu_cache_bytes(options, page_bytes) // page_bytes
    if options.num_gpu_blocks_override is not None:
        return options.num_gpu_blocks_override

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    largest_step()
    needed = torch.cuda.max_memory_reserved(device) + _GPU_RESERVE
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    share = int(total * options.gpu_memory_utilization)
    allowed = min(share, free + torch.cuda.memory_reserved(device))
    if allowed < needed + page_bytes:
        limit = "--gpu-memory-utilization allows" if allowed == share else "other programs leave"
        raise StartError(
            f"the weights and the largest step take {needed / GIB:.1f} GiB of the GPU, "
            f"and {limit} {allowed / GIB:.1f} GiB, so no KV cache fits"
        )
    return (allowed - needed) // page_bytes


def _cpu_cache_bytes(options: EngineOptions, page_bytes: int) -> int:
    """Memory is only touched as the cache fills, so too large a one would fail while serving."""
    total: int = psutil.virtual_memory().total
    size: float
    if options.num_gpu_blocks_override is not None:
        flag, size = "--num-gpu-blocks-override", options.num_gpu_blocks_override * page_bytes
    elif options.cpu_kv_cache_gb is not None:
        flag, size = "--cpu-kv-cache-gb", options.cpu_kv_cache_gb * GIB
    else:
        return min(4 * GIB, total // 2)
    if not size <= total:
        raise StartError(
            f"{flag} asks for {size / GIB:.1f} GiB, but the machine has {total / GIB:.1f} GiB"
        )
    return int(size)


def fit_context(wanted: int, options: EngineOptions, pool: PagePool, page_bytes: int) -> int:
    """One request of the full context length must fit alone, or it could never finish."""
    capacity = pool.page_count * pool.page_size
    if capacity < (options.max_model_len or 2):
        needed = -(-wanted // pool.page_size) * page_bytes
        raise StartError(
            f"one request of {wanted} tokens needs {needed / GIB:.3g} GiB of KV cache, but the "
            f"cache has {pool.page_count * page_bytes / GIB:.3g} GiB, or {capacity} tokens; "
            "lower --max-model-len or give the cache more memory"
        )
    return min(wanted, capacity)
