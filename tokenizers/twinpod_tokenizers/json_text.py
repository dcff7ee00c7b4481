"""Reads the JSON that a request carries as text: schemas, and arguments."""

import json
from typing import Any

from twinpod_tokenizers.errors import InvalidPromptError

MAX_JSON_DEPTH = 64
MAX_SCHEMA_LENGTH = 2**18


def parse_json(field: str, text: str) -> Any:
    try:
        value = json.loads(text)
        # Python's JSON has NaN, and halves of surrogate pairs. Neither may go further.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise _too_deep(field) from None
    except ValueError as error:
        raise InvalidPromptError(field, f"is not valid JSON: {error}") from None
    if nests_too_deeply(value):
        raise _too_deep(field)
    return value


def parse_object(field: str, text: str) -> dict[str, Any]:
    """For a schema, or for settings. An empty text is an empty object."""
    if len(text) > MAX_SCHEMA_LENGTH:
        reason = f"has {len(text)} characters; the limit is {MAX_SCHEMA_LENGTH}"
        raise InvalidPromptError(field, reason)
    value = parse_json(field, text or "{}")
    if not isinstance(value, dict):
        raise InvalidPromptError(field, "must be a JSON object")
    return value


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        containers = (item for item in level if isinstance(item, dict | list))
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    return any(isinstance(item, dict | list) for item in level)


def _too_deep(field: str) -> InvalidPromptError:
    return InvalidPromptError(field, f"nests more than {MAX_JSON_DEPTH} levels deep")
