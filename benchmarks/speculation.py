"""What drafts gain on a real model, and what they cost on a GPU.

python -m benchmarks.speculation gain [MODEL] | cost [SHAPE] | head [SHAPE [VLLM_SITE]]
"""

import json
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.mixes import random_prompt
from benchmarks.peer import in_vllm, step_seconds
from benchmarks.shapes import SHAPES, model_folder
from twinpod_engine.api.options import EngineOptions
from twinpod_engine.api.submission import Generation, Sampling, Submission
from twinpod_engine.engine import Engine
from twinpod_engine.startup.start import start_engine
from twinpod_services.cli.fetching import fetch_model
from twinpod_services.cli.options import ModelOptions

_EDIT = """\
Rewrite this function with the variable `total` renamed to `result`. Change nothing else.

```python
def average_length(words):
    total = 0
    for word in words:
        if not word.startswith("#"):
            total += len(word.strip())
    if len(words) == 0:
        raise ValueError("there are no words to measure")
    return total / len(words)
```"""

_HEAD_DRAFTS = 3
_HEAD = {  # over the model's settings, for an EAGLE-3 head of the published size
    "architectures": ["Eagle3LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "draft_vocab_size": 32_000,
}
_BATCHES = 1, 16, 64
_ids = count()


class Run(NamedTuple):
    tokens: int
    steps: int
    step_seconds: float


def editing_task(folder: Path) -> list[int]:
    from transformers import AutoTokenizer

    chat = [{"role": "user", "content": _EDIT}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])


def run(engine: Engine, prompts: list[list[int]], task: Generation) -> Run:
    """It counts the first request's tokens, in the steps that gave some to every request."""
    ids = [next(_ids) for _ in prompts]
    for id, prompt in zip(ids, prompts, strict=True):
        engine.submit(Submission(id=id, prompt=prompt, task=task))
    arrivals = []
    while engine.busy:
        if len(tokens := dict(engine.step().tokens)) == len(ids):
            arrivals.append((time.perf_counter(), len(tokens[ids[0]])))
    times, counts = zip(*arrivals, strict=True)
    return Run(sum(counts), len(counts), (times[-1] - times[0]) / (len(times) - 1))


def gain(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    source, _ = fetch_model(model, ModelOptions(), EngineOptions())
    task = Generation(max_tokens=80, sampling=Sampling(temperature=0))
    for options in (EngineOptions(), EngineOptions(speculate="ngram")):
        engine, prompts = start_engine(source.folder, options), [editing_task(source.folder)]
        _, result = (run(engine, prompts, task) for _ in range(2))  # The first prices the steps.
        each = result.tokens / result.steps
        rate = each / result.step_seconds
        print(f"{options.speculate or 'plain'}: {each:.2f} tokens a step, {rate:.1f} tokens/s")


def cost(shape: str = "8b") -> None:
    """A biased token is always drafted right. At temperature 1, random weights never repeat."""
    prompt = random_prompt(random.Random(0), 128)
    samplings = {
        "Four drafts verified": Sampling(temperature=0, logit_bias={1000: 100}),
        "Drafts that never hit": Sampling(temperature=1, seed=0),
    }
    with model_folder(shape) as folder:
        plain, drafting = (
            start_engine(
                folder,
                EngineOptions(load_format="dummy", num_gpu_blocks_override=512, speculate=source),
            )
            for source in (None, "ngram")
        )
    for label, sampling in samplings.items():
        task = Generation(max_tokens=512, sampling=sampling)
        ours, usual = (
            min((run(engine, [prompt], task) for _ in range(3)), key=lambda each: each.step_seconds)
            for engine in (drafting, plain)
        )
        ratio = ours.step_seconds / usual.step_seconds
        print(f"{label}: {ratio:.3f} times a plain step, at {ours.tokens / ours.steps:.2f} tokens")


def head(shape: str = "8b", vllm_site: str = "") -> None:
    """The weights are random, so this times steps, and says nothing of hits."""
    rng = random.Random(0)
    batches = [[random_prompt(rng, 128) for _ in range(size)] for size in _BATCHES]
    with model_folder(shape) as folder, TemporaryDirectory() as name:
        Path(name, "config.json").write_text(json.dumps(SHAPES[shape] | _HEAD))
        timers = {"Twinpod": partial(_step_seconds, folder, batches)}
        if vllm_site:
            site = Path(vllm_site)
            timers["vLLM"] = partial(in_vllm, site, step_seconds, shape, batches, _HEAD_DRAFTS)
        for label, timer in reversed(timers.items()):  # vLLM needs the whole card.
            for size, plain, drafted in zip(_BATCHES, timer(None), timer(name), strict=True):
                step = f"{1000 * drafted:.2f} ms, or {drafted / plain:.3f} plain steps"
                print(f"{label}, {size} requests: {step}")


def _step_seconds(folder: Path, batches: list[list[list[int]]], head: str | None) -> list[float]:
    options = EngineOptions(
        load_format="dummy",
        num_gpu_blocks_override=1024,
        speculate_model=head,
        num_speculative_tokens=_HEAD_DRAFTS,
        min_speculative_tokens=_HEAD_DRAFTS if head else 0,
    )
    engine = start_engine(folder, options)
    task = Generation(max_tokens=256, sampling=Sampling(temperature=0))
    return [min(run(engine, each, task).step_seconds for _ in range(2)) for each in batches]


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"gain": gain, "cost": cost, "head": head}
    commands[sys.argv[1]](*sys.argv[2:])
