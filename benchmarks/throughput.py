"""`make bench`: tokens per second through both pods, beside vLLM's if it is pointed at one."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.mixes import MIXES, measure
from benchmarks.peer import time_vllm
from benchmarks.probes import PROBES
from benchmarks.server import serving
from benchmarks.shapes import SHAPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["8b", "0.7b", "moe"])
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=list(MIXES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--vllm", type=Path, help="the folder that holds the vllm package")
    parser.add_argument("--probes", action="store_true", help="also run benchmarks/probes.py")
    parser.add_argument("--json", type=Path, help="where to save every figure")
    options, server_flags = parser.parse_known_args()

    results: dict[str, Any] = {}
    for shape in options.shapes:
        for engine, figures in _time_engines(shape, options, server_flags):
            results.setdefault(shape, {})[engine] = figures
            if options.json:  # Saved as they come, since a whole run takes a quarter of an hour.
                options.json.write_text(json.dumps(results, indent=1) + "\n")
    print("\n".join(table(results, options.mixes)))


def _time_engines(
    shape: str, options: argparse.Namespace, server_flags: list[str]
) -> Iterator[tuple[str, Any]]:
    with serving(shape, server_flags) as (server, start):
        ours = {**start, "rates": measure(server.generate, options.mixes, options.repeats)}
        for probe in PROBES[shape] if options.probes else ():
            ours |= probe(server)
    yield "Twinpod", ours
    if options.vllm:
        yield "vLLM", time_vllm(options.vllm, shape, options.mixes, options.repeats)


def table(results: dict[str, Any], mixes: list[str]) -> Iterator[str]:
    """Medians in Markdown, then the other figures."""
    rows = [["Shape", "", *mixes], ["---", "---", *["---:"] * len(mixes)]]
    for shape, engines in results.items():
        rates = {name: [median(e["rates"][mix]) for mix in mixes] for name, e in engines.items()}
        rows += [[shape, name, *(f"{rate:,.0f}" for rate in row)] for name, row in rates.items()]
        if "vLLM" in rates:
            pairs = zip(rates["Twinpod"], rates["vLLM"], strict=True)
            rows.append([shape, "ratio", *(f"{ours / theirs:.2f}" for ours, theirs in pairs)])
    yield from (f"| {' | '.join(row)} |" for row in rows)
    yield ""
    for shape, engines in results.items():
        for name, figures in engines.items():
            for label, value in figures.items():
                if isinstance(value, int | float):
                    yield f"{shape}, {name}, {label.replace('_', ' ')}: {round(value, 3):,}"


if __name__ == "__main__":
    main()
