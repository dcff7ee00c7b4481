"""Reads the tensors of a safetensors checkpoint, whole or sharded."""

from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from twinpod_engine.checkpoint_files import SHARD_INDEX, SINGLE_FILE
from twinpod_engine.errors import StartError
from twinpod_engine.loading.settings import read_json


def read_safetensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Files are mapped one at a time, so the host holds no more than a shard."""
    for path in _shards(folder):
        try:
            with safe_open(path, framework="pt") as shard:
                for name in shard.offset_keys():
                    yield name, shard.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise StartError(f"cannot read {path}: {error}") from error


def _shards(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / SHARD_INDEX).exists():
        raise StartError(f"{folder} has neither {SINGLE_FILE} nor {SHARD_INDEX}")
    match read_json(folder / SHARD_INDEX).get("weight_map"):
        case dict(files) if all(Path(str(name)).name == name for name in files.values()):
            return sorted({folder / name for name in files.values()})
    raise StartError(f"{folder / SHARD_INDEX} needs a weight_map from tensors to files beside it")
