"""Some repositories, as DBRX's first, ship no vocabulary, and only name one of tiktoken's."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from twinpod_tokenizers.errors import BundleError, one_line

_KNOWN = "cl100k_base"


def fetch_named_encoding(config: Mapping[str, Any]) -> dict[str, bytes]:
    """Give the files that stand for it, if the config names one. tiktoken caches its download."""
    if "tiktoken" not in str(config.get("tokenizer_class")).lower():
        return {}
    import tiktoken

    try:
        name = config.get("encoding_name") or tiktoken.encoding_name_for_model(config["model_name"])
        if name != _KNOWN:
            raise ValueError(f"it is {name}, and only {_KNOWN} is known")
        encoding = tiktoken.get_encoding(name)
    except (KeyError, ValueError, OSError) as error:
        raise BundleError(f"cannot get the tokenizer's vocabulary: {one_line(error)}") from error
    rank = encoding.encode_single_token
    tokens = sorted(encoding.token_byte_values(), key=rank)
    lines = b"".join(b"%b %d\n" % (base64.b64encode(token), rank(token)) for token in tokens)
    special = {str(rank(each)): {"content": each} for each in sorted(encoding.special_tokens_set)}
    merged = {**config, "added_tokens_decoder": special | config.get("added_tokens_decoder", {})}
    return {f"{name}.tiktoken": lines, "tokenizer_config.json": json.dumps(merged).encode()}
