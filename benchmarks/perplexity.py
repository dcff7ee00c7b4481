"""A model's perplexity on one text, for each way of holding its weights and its cache."""

import argparse
from dataclasses import replace
from math import exp
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer

from twinpod_engine.options import EngineOptions
from twinpod_engine.startup import start_engine
from twinpod_engine.submission import Generation, Sampling, Submission
from twinpod_services.cli.fetching import fetch_model
from twinpod_services.cli.flags import ModelFlags

_BF16 = EngineOptions(dtype="bfloat16", max_model_len=4096)
_CHOICES = {
    "bf16": _BF16,
    "FP8 weights": replace(_BF16, quantization="fp8"),
    "FP8 cache": replace(_BF16, kv_cache_dtype="fp8"),
    "FP8 weights and cache": replace(_BF16, quantization="fp8", kv_cache_dtype="fp8"),
    "int8 weights": replace(_BF16, quantization="int8"),
    "int4 weights": replace(_BF16, quantization="int4"),
}


def perplexity(folder: Path, options: EngineOptions, ids: list[int]) -> float:
    engine = start_engine(folder, options)
    task = Generation(max_tokens=0, sampling=Sampling(), prompt_logprobs=0)
    engine.submit(Submission(id=0, prompt=ids, task=task))
    logprobs = []
    while engine.busy:
        logprobs += [entry.own for _, entries in engine.step().logprobs for entry in entries]
    return exp(-fmean(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    given = parser.parse_args()
    folder = fetch_model(given.model, ModelFlags(), _BF16)[0].folder
    text = " ".join(given.text.read_text(encoding="utf-8").split())
    ids = AutoTokenizer.from_pretrained(folder)(text)["input_ids"][: _BF16.max_model_len]

    print(f"{len(ids):,} tokens")
    base = None
    for label, options in _CHOICES.items():
        value = perplexity(folder, options, ids)
        base = base or value
        print(f"| {label} | {value:.3f} | {value / base - 1:+.1%} |")


if __name__ == "__main__":
    main()
