"""Bytes to a body, with one clear error for whatever is wrong."""

from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails, from_json

from twinpod_services.errors import CallError, invalid
from twinpod_services.gateway.bodies import Body
from twinpod_services.tokenizer_pod.limits import MAX_PROMPT_SIZE

# Room for the longest prompt of ids. A value takes a hundred bytes once it is parsed.
MAX_VALUES = MAX_PROMPT_SIZE + 2**16

Kind = TypeVar("Kind", bound=Body)


def read_body(kind: type[Kind], data: bytes) -> Kind:
    if len(data) > MAX_VALUES and sum(map(data.count, b",[{")) > MAX_VALUES:
        raise invalid("", f"the body has more than {MAX_VALUES} commas and brackets")
    try:
        given = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise invalid("", f"the body is not valid JSON, or nests too deeply: {error}") from None
    if not isinstance(given, dict):
        raise invalid("", "the body must be a JSON object")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        # Each arm of a union has its complaint. The one that got furthest is what was meant.
        complaints = [_complaint(given, each) for each in error.errors(include_url=False)[:64]]
        raise max(reversed(complaints), key=lambda each: each[0])[1] from None


def _complaint(given: Any, error: ErrorDetails) -> tuple[int, CallError]:
    """pydantic's path also names the arms of unions, which are not in the body."""
    steps, is_missing = [], error["type"] == "missing"
    for step in error["loc"][: -1 if is_missing else None]:
        if step in given if isinstance(given, dict) else isinstance(step, int):
            steps.append(step)
            given = given[step]
    if is_missing:
        steps.append(error["loc"][-1])
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    unsupported = error["type"] in ("extra_forbidden", "none_required")
    return len(steps), invalid(path[1:], "is not supported" if unsupported else error["msg"])
