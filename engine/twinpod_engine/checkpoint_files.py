"""Which of a repository's files an engine reads. It imports no torch, which is slow to load."""

import re
from collections.abc import Iterable

from twinpod_engine.options import LoadFormat

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors")
_SETTINGS = re.compile(
    r"(config|config_sentence_transformers|modules|sentence_bert_config|tokenizer_config"
    r"|[^/]*Pooling/config|vit/[^/]+/config)\.json"
)


def checkpoint_file_names(names: Iterable[str], load_format: LoadFormat) -> list[str]:
    names = sorted(names)
    settings = [name for name in names if _SETTINGS.fullmatch(name)]
    if load_format == "dummy":
        return settings
    if SINGLE_FILE in names:
        return [*settings, SINGLE_FILE]
    return settings + [name for name in names if name == SHARD_INDEX or _SHARD.fullmatch(name)]
