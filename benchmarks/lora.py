"""batch32 over eight adapters of rank 16, and over none, beside a server that takes no adapters."""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.mixes import Generate, measure
from benchmarks.server import serving
from benchmarks.shapes import SHAPES

_COUNT, _RANK = 8, 16


def save_adapter(folder: Path, config: dict[str, Any]) -> None:
    """On every projection, with weights as small as the base's."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (
        config[f"num_{n}_heads"] * config["head_dim"] for n in ("attention", "key_value")
    )
    shapes = {f"self_attn.{part}_proj": (width, keys) for part in "kv"}
    shapes |= {"self_attn.q_proj": (width, queries), "self_attn.o_proj": (queries, width)}
    shapes |= {f"mlp.{part}_proj": (width, inner) for part in ("gate", "up")}
    shapes["mlp.down_proj"] = inner, width
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{kind}.weight": torch.empty(
            shape
        ).uniform_(-1e-3, 1e-3)
        for layer in range(config["num_hidden_layers"])
        for name, (inputs, outputs) in shapes.items()
        for kind, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": _RANK, "lora_alpha": _RANK}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["8b", "0.7b"], nargs="?", default="8b")
    shape, names = parser.parse_args().shape, [f"adapter{index}" for index in range(_COUNT)]

    def report(label: str, generate: Generate) -> None:
        print(f"{label}: {median(measure(generate, ['batch32'], 3)['batch32']):,.0f} tokens/s")

    with serving(shape) as (server, _):
        report("Without LoRA", server.generate)
    with TemporaryDirectory() as folder:
        for name in names:
            save_adapter(Path(folder, name), SHAPES[shape])
        flags = [f"--lora-modules={name}={folder}/{name}" for name in names]
        with serving(shape, [*flags, f"--max-lora-rank={_RANK}"]) as (server, _):
            report("With adapters loaded, and none used", server.generate)
            report(f"Over {_COUNT} adapters", partial(server.generate, models=names))


if __name__ == "__main__":
    main()
