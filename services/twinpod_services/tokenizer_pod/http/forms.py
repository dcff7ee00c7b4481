"""Parses multipart/form-data, from a body that has arrived whole and within its limits.

`email` reads the headers. python-multipart would copy a file twice more, and keep it in a cycle.
"""

from collections.abc import Iterator
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any, get_origin

from twinpod_engine.api.errors import FieldError
from twinpod_services.errors import BadRequestError
from twinpod_services.tokenizer_pod.http.bodies import Form

MAX_PARTS = 256
MAX_TEXT_BYTES = 2**16  # in a field that is no file
_MAX_HEADER_BYTES = 2**12
_MAX_BOUNDARY_LENGTH = 70  # RFC 2046's


def parse_form(kind: type[Form], data: bytearray, content_type: str) -> dict[str, Any]:
    """A list's items each have a part, named with or without `[]`. An empty text is unset."""
    given: dict[str, Any] = {}
    for spelling, content in _parts(data, _boundary(content_type)):
        name = spelling.partition("[")[0]
        declared = field.annotation if (field := kind.model_fields.get(name)) else None
        value = bytes(content) if declared is bytes else _text(name, content)
        if value == "":
            continue
        if get_origin(declared) is list:
            given.setdefault(name, []).append(value)
        elif field and name in given and (spelling == name or declared in (bytes, str)):
            raise FieldError(name, "is given more than once")
        else:
            given[name] = value
    return given


def _boundary(content_type: str) -> bytes:
    header = Message()
    header["Content-Type"] = content_type
    boundary = header.get_boundary("")
    is_sound = boundary.isascii() and 0 < len(boundary) <= _MAX_BOUNDARY_LENGTH
    if header.get_content_type() != "multipart/form-data" or not is_sound:
        raise BadRequestError("the body must be multipart/form-data, with a boundary")
    return boundary.encode()


def _parts(data: bytearray, boundary: bytes) -> Iterator[tuple[str, memoryview]]:
    delimiter = b"\r\n--" + boundary
    end = data.find(delimiter[2:]) - 2  # The first needs no line break before it.
    for _ in range(MAX_PARTS + 1):
        start = end + len(delimiter)
        if data.startswith(b"--", start):
            return
        end = data.find(delimiter, start)
        blank_line = data.find(b"\r\n\r\n", start, min(start + _MAX_HEADER_BYTES, end + 2))
        if end < 0 or blank_line < 0:
            raise BadRequestError("the multipart body is malformed, or ends early")
        headers = BytesHeaderParser().parsebytes(bytes(data[start:blank_line]).lstrip())
        if not isinstance(name := headers.get_param("name", header="Content-Disposition"), str):
            raise BadRequestError("a part of the multipart body has no name")
        yield name, memoryview(data)[blank_line + 4 : end]
    raise BadRequestError(f"the multipart body has more than {MAX_PARTS} parts")


def _text(name: str, content: memoryview) -> str:
    if len(content) > MAX_TEXT_BYTES:
        raise FieldError(name, f"has {len(content)} bytes; the limit is {MAX_TEXT_BYTES}")
    try:
        return str(content, "utf-8")
    except UnicodeDecodeError:
        raise FieldError(name, "is not UTF-8") from None
