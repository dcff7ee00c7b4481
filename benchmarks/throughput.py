"""`make bench`: throughput and latency through both pods, beside vLLM's if it is pointed at one."""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.embedding import measure_embeddings
from benchmarks.loads import KEYS, LOADS, generate_at_once, measure_loads
from benchmarks.mixes import MIXES, measure
from benchmarks.peer import VLLM_MODEL, serving_vllm
from benchmarks.probes import PROBES
from benchmarks.results import Update, merge
from benchmarks.server import serving
from benchmarks.shapes import SHAPES
from twinpod_services.cli.bench_calls import Target
from twinpod_services.cli.credentials import ClientCredentials


def main() -> None:
    options, server_flags = _parse_arguments()
    results: dict[str, Any] = {}
    for shape in options.shapes:
        engines = {} if options.only_vllm else {"Twinpod": _twinpod(shape, options, server_flags)}
        if options.vllm:
            engines["vLLM"] = _vllm(shape, options)
        for engine, updates in engines.items():
            for update in updates:  # Shown and saved as they come, since a run can be cut short.
                print(f"{shape}, {engine}: {json.dumps(update)}", flush=True)
                merge(results, {shape: {engine: update}})
                if options.json:
                    options.json.write_text(json.dumps(results, indent=1) + "\n")
    if options.mixes:
        print("", *table(results, options.mixes), sep="\n")
    measured = [figures for engines in results.values() for figures in engines.values()]
    if any(
        "error" in run for e in measured for runs in e.get("loads", {}).values() for run in runs
    ):
        sys.exit("A load has failed.")


def _parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    epilog = "Other flags go to Twinpod's server."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=["8b", "0.7b", "moe"])
    add("--mixes", nargs="+", choices=MIXES, help="by default all, or none beside other loads")
    add("--repeats", type=int, default=3, help="of each mix")
    add("--loads", nargs="+", choices=LOADS, default=[], help="these run over HTTP")
    add("--embeddings", action="store_true", help="time the loads of benchmarks/embedding.py")
    add("--load-repeats", type=int, default=1, help="of each load")
    add("--request-rate", nargs="+", type=float, default=[18.0], help="of arrivals, a second")
    add("--arrival-seconds", type=float, default=20.0, help="for each rate")
    add("--probes", action="store_true", help="also run benchmarks/probes.py")
    add("--vllm", type=Path, help="the folder that holds the vllm package")
    add("--vllm-flags", type=shlex.split, default=[], help="for its server, as one string")
    add("--only-vllm", action="store_true", help="leave Twinpod out")
    add("--kernel-cache", type=Path, help="keep Triton's kernels here, so that starts are warm")
    add("--json", type=Path, help="where to save every figure")
    options, server_flags = parser.parse_known_args()
    if options.only_vllm and not options.vllm:
        parser.error("--only-vllm needs --vllm")
    if options.vllm and options.embeddings and (options.mixes or options.loads):
        parser.error("vLLM's server embeds or generates, so --embeddings needs a run of its own")
    if min(options.request_rate) <= 0:
        parser.error("--request-rate must be above 0")
    options.mixes = options.mixes or ([] if options.loads or options.embeddings else list(MIXES))
    return options, server_flags


def _twinpod(shape: str, options: argparse.Namespace, flags: list[str]) -> Iterator[Update]:
    keys = KEYS if "two_keys" in options.loads else ()
    with serving(shape, flags, keys=keys, kernel_cache=options.kernel_cache) as (server, start):
        yield start
        for mix in options.mixes:
            yield {"rates": measure(server.generate, [mix], options.repeats)}
        for probe in PROBES.get(shape, ()) if options.probes else ():
            yield probe(server)
        yield from _loads(Target(server.url), options)
        yield from _embeddings(options, http=Target(server.url), grpc=Target(server.address))


def _vllm(shape: str, options: argparse.Namespace) -> Iterator[Update]:
    flags = ["--runner=pooling"] * options.embeddings + options.vllm_flags
    began = time.perf_counter()
    with serving_vllm(options.vllm, shape, KEYS, flags) as url:
        yield {"start_seconds": time.perf_counter() - began}
        target = Target(url, VLLM_MODEL, ClientCredentials(key=KEYS[0]))
        for mix in options.mixes:
            yield {"rates": measure(partial(generate_at_once, target), [mix], options.repeats)}
        yield from _loads(target, options)
        yield from _embeddings(options, http=target)


def _loads(target: Target, options: argparse.Namespace) -> Iterator[Update]:
    if options.loads:
        pace = options.request_rate, options.arrival_seconds
        for name, figures in measure_loads(target, options.loads, options.load_repeats, *pace):
            yield {"loads": {name: [figures]}}


def _embeddings(options: argparse.Namespace, **targets: Target) -> Iterator[Update]:
    for repeat in range(options.load_repeats if options.embeddings else 0):
        for protocol, target in targets.items():
            keyed = replace(target, credentials=ClientCredentials(key=KEYS[0]))
            for name, rate in measure_embeddings(keyed, repeat):
                yield {"texts_per_s": {f"{name} over {protocol}": [rate]}}


def table(results: dict[str, Any], mixes: list[str]) -> Iterator[str]:
    """The mixes' medians, in Markdown."""
    rows = [["Shape", "", *mixes], ["---", "---", *["---:"] * len(mixes)]]
    for shape, engines in results.items():
        rates = {name: [median(e["rates"][mix]) for mix in mixes] for name, e in engines.items()}
        rows += [[shape, name, *(f"{rate:,.0f}" for rate in row)] for name, row in rates.items()]
        if len(rates) == 2:
            pairs = zip(rates["Twinpod"], rates["vLLM"], strict=True)
            rows.append([shape, "ratio", *(f"{ours / theirs:.2f}" for ours, theirs in pairs)])
    yield from (f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    main()
