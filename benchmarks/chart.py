"""Draws the ratios of a run that `make bench` saved: python -m benchmarks.chart RUN.json OUT.svg"""

import json
import sys
from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure


def main(run: str, out: str) -> None:
    results = json.loads(Path(run).read_bytes())
    figure = Figure(figsize=(7, 0.6 + 2 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, sharex=True)[:, 0]
    for axes, (shape, engines) in zip(panels, results.items(), strict=True):
        ours, theirs = engines["Twinpod"]["rates"], engines["vLLM"]["rates"]
        ratios = [median(ours[mix]) / median(theirs[mix]) for mix in ours]
        axes.bar_label(axes.barh(list(ours), ratios, color="#2b7a78"), fmt="%.2f", padding=4)
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set_title(shape, loc="left")
        axes.margins(x=0.1)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Tokens per second, as a multiple of vLLM's")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
