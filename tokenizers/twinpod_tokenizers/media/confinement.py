"""Has a file read by a confined process: see `reader`."""

import json
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from threading import Event, Lock
from typing import IO, Any, Literal, TypeVar

from twinpod_tokenizers.errors import MediaError

Job = Literal["video header", "video frames", "audio header", "audio samples"]
Result = TypeVar("Result")

# The memory and the processor time that a job gets.
_FOR_A_HEADER = {"bytes": 2**28, "seconds": 5}
_FOR_DECODING = {"bytes": 2**30, "seconds": 300}
_READER = [sys.executable, "-P", str(Path(__file__).with_name("reader.py"))]

_stop: ContextVar[Event | None] = ContextVar("stop", default=None)


class Output:
    """What the reader writes. Raises MediaError if it refuses the file, or is stopped."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def fields(self) -> Any:
        with suppress(ConnectionError):
            while (line := self._stream.readline()).endswith(b"\n"):
                if (stop := _stop.get()) and stop.is_set():
                    raise MediaError("is no longer wanted")
                if line.isspace():
                    continue
                if "refusal" in (fields := json.loads(line)):
                    raise MediaError(fields["refusal"])
                return fields
        raise _stopped()

    def read(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) < size:
            raise _stopped()
        return data


class _ForkServer:
    """The reader's parent process. It starts with the first file, and again if it has died."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._process is None or self._process.poll() is not None:
                self._start()
            socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
        return ours

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            nothing = subprocess.DEVNULL
            # In a group of its own, it is spared the signal that asks the pod to drain.
            self._process = subprocess.Popen(
                _READER, stdin=theirs.fileno(), stdout=nothing, stderr=nothing, process_group=0
            )


_server = _ForkServer()


def can_decode() -> bool:
    return find_spec("av") is not None


def read_until(stop: Event, function: Callable[[], Result]) -> Result:
    """Call `function`. Once `stop` is set, a reader that it has opened ends at its next line."""
    token = _stop.set(stop)
    try:
        return function()
    finally:
        _stop.reset(token)


@contextmanager
def confined_reader(job: Job, data: bytes, **arguments: object) -> Iterator[Output]:
    """Leaving the block closes the connection, which ends the reader at its next write."""
    kind, wanted = job.split()
    if not can_decode():
        raise MediaError(f"cannot be decoded: install the tokenizer pod with the extra [{kind}]")
    if not data:
        raise MediaError("is empty")
    request = {"job": job, **arguments, **(_FOR_A_HEADER if wanted == "header" else _FOR_DECODING)}
    with _server.connect() as connection, connection.makefile("rb") as stream:
        with suppress(OSError):  # The reader has died, and reading will say so.
            connection.sendall(json.dumps(request).encode() + b"\n")
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
        yield Output(stream)


def _stopped() -> MediaError:
    return MediaError("is corrupt, or takes more memory or time than the decoder is given")
