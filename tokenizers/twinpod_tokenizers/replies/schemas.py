"""Takes out of a JSON Schema what llguidance would get wrong, or give up on."""

import re
from typing import Any

from twinpod_tokenizers.errors import InvalidPromptError

_LARGEST = 2**53 - 1  # llguidance reads every number as a double
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LOOKS_AROUND_OR_BACK = re.compile(r"\(\?<?[=!]|\\[1-9]")


def enforceable(schema: Any, field: str, lenient: bool) -> Any:
    """Only a `lenient` result can admit a value that the schema does not."""
    if isinstance(schema, list):
        return [enforceable(each, field, lenient) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: enforceable(v, field, lenient) for name, v in value.items()}
        elif keyword in ("const", "enum", *_LOWER_BOUNDS, *_UPPER_BOUNDS):
            if isinstance(value, int | float) and keyword != "const":  # as for any 64-bit integer
                value = max(value, -_LARGEST) if keyword in _LOWER_BOUNDS else min(value, _LARGEST)
            if not _is_too_large(value):
                kept[keyword] = value
            elif not lenient:
                raise InvalidPromptError(
                    field, f"has a {keyword} beyond {_LARGEST}, which would be rounded"
                )
        elif not (lenient and keyword == "pattern" and _LOOKS_AROUND_OR_BACK.search(str(value))):
            kept[keyword] = (
                value if keyword in ("default", "examples") else enforceable(value, field, lenient)
            )
    return kept


def _is_too_large(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_too_large, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST
