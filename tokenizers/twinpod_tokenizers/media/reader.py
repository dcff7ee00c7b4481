"""A program that reads video and audio with PyAV, with bounded memory and time, and no files.

It is a process because a few bytes of an MP4's index can make FFmpeg take gigabytes on opening it.
It forks a child for each connection that it is handed, so that no file waits for Python to start.
The child reads a line of JSON and then the file. It writes lines of JSON, each with any pixels or
samples after it, and an empty line for each frame that it passes over. It imports nothing of
Twinpod's.
"""

import io
import json
import os
import resource
import signal
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any, NoReturn

import av
import av.subtitles.codeccontext  # PyAV would import these when no file can be opened any more.
import av.subtitles.stream
from av.audio import AudioFrame
from av.container import InputContainer
from av.video import VideoFrame

_CONTAINER_OPTIONS = {
    "protocol_whitelist": "none",
    "codec_whitelist": "none",  # FFmpeg would decode some frames on opening, before any check.
    "max_streams": "32",
}
# For each kind of track: FFmpeg's demuxers, and the containers that they read.
_CONTAINERS = {
    "video": ("mov,matroska", "MP4, MOV, WebM, Matroska"),
    "audio": ("wav,flac,mp3,ogg,mov,matroska", "WAV, FLAC, MP3, Ogg, M4A, WebM"),
}
# Audio needs no guesses from its first packets, which for a WAV take longer than decoding it. Nor
# need a WAV's packets be small.
_AUDIO_OPTIONS = {"probesize": "32", "max_size": "32768"}
_LEAST_SHOWN = 0.8  # of the packets. Some hold no picture, such as VP8's hidden references.
_SAMPLES_PER_BLOCK = 2**15


def write_video_header(container: InputContainer, most_frames: int) -> None:
    """Frames are counted, since Matroska states no number, and an MP4's can be wrong."""
    stream, count = container.streams.video[0], 0
    for read, packet in enumerate(container.demux(stream)):  # An empty packet ends them.
        if read > most_frames:
            _refuse(f"has more than {most_frames:,} frames")
        if packet.is_corrupt:
            _refuse("is corrupt: a frame is cut short")
        count += packet.size > 0 and not packet.is_discard
    context, fps = stream.codec_context, float(stream.average_rate or stream.guessed_rate or 0)
    _write(codec=context.codec.canonical_name, header=[context.width, context.height, count, fps])


def write_frames(
    container: InputContainer, indices: list[int], frame_count: int, most_pixels: int
) -> None:
    stream, wanted = container.streams.video[0], Counter(indices)
    stream.codec_context.options = {"max_pixels": str(most_pixels), "err_detect": "explode"}
    stream.codec_context.thread_count = 1
    index, frame = 0, None
    for index, frame in enumerate(islice(container.decode(stream), indices[-1] + 1)):
        if frame.is_corrupt:
            _refuse(f"is corrupt at frame {index}")
        if index not in wanted:  # Only a write can find that no one listens any more.
            sys.stdout.buffer.write(b"\n")
            sys.stdout.buffer.flush()
        for _ in range(wanted.pop(index, 0)):
            _write_frame(frame)
    for _ in wanted.elements():
        if frame is None or index + 1 < _LEAST_SHOWN * frame_count:
            _refuse(f"is corrupt: it shows too few of its {frame_count} frames")
        _write_frame(frame)


def write_audio_header(container: InputContainer, most_seconds: float) -> None:
    """Packets are timed, since a recording in progress states no duration, and an MP3 guesses."""
    stream, total, start, seconds = container.streams.audio[0], 0, None, 0.0
    for packet in container.demux(stream):
        if packet.size and packet.pts is not None:
            start = packet.pts if start is None else start
            duration = packet.duration or 0  # The last one in Ogg can be negative, and wrap around.
            total = max(total, packet.pts - start) + (duration if duration < 2**31 else 0)
            if (seconds := float(total * (stream.time_base or 0))) > most_seconds:
                break
    _write(codec=stream.codec_context.codec.canonical_name, seconds=seconds)


def write_samples(container: InputContainer, rate: int, most_channels: int) -> None:
    """Write blocks of float32 with their channels interleaved, and last an empty one."""
    # Files that were joined can change their form midway.
    for (*_, channels), frames in groupby(_audio_frames(container), _form_of):
        if channels > most_channels:
            _refuse(f"has {channels} channels; the limit is {most_channels}")
        resampler = av.AudioResampler("flt", rate=rate, frame_size=_SAMPLES_PER_BLOCK)
        for frame in chain(frames, [None]):
            for block in resampler.resample(frame):
                _write(size=(size := block.samples * channels * 4), channels=channels)
                sys.stdout.buffer.write(memoryview(block.planes[0])[:size])
    _write(size=0, channels=1)


_JOBS: dict[str, Callable[..., None]] = {
    "video header": write_video_header,
    "video frames": write_frames,
    "audio header": write_audio_header,
    "audio samples": write_samples,
}


def read_one_file() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    file = io.BytesIO(sys.stdin.buffer.read())
    _confine(request.pop("bytes"), request.pop("seconds"))
    kind = (job := request.pop("job")).split()[0]
    demuxers, names = _CONTAINERS[kind]
    options = _CONTAINER_OPTIONS | {"format_whitelist": demuxers}
    options |= _AUDIO_OPTIONS if kind == "audio" else {}
    try:
        container = av.open(file, "r", container_options=options, metadata_errors="ignore")
    except av.FFmpegError:
        _refuse(f"is corrupt, or is none of {names}")
    if not (streams := getattr(container.streams, kind)) or not streams[0].codec_context:
        _refuse(f"has no {kind} track that can be read")
    try:
        _JOBS[job](container, **request)
    except av.FFmpegError as error:
        _refuse(f"is corrupt: {error.strerror}")


def main() -> None:
    """Connections come over standard input, until the process that started this one has gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # No child is left a zombie.
    parent = socket.socket(fileno=sys.stdin.fileno())
    while connections := socket.recv_fds(parent, 1, 1)[1]:
        if os.fork() == 0:
            for stream in (sys.stdin, sys.stdout):  # The child loses its way to other files.
                os.dup2(connections[0], stream.fileno())
            try:
                read_one_file()
            finally:
                with suppress(OSError):
                    sys.stdout.buffer.flush()
                os._exit(0)
        os.close(connections[0])


def _confine(byte_count: int, seconds: int) -> None:
    """With no descriptor to be had, no file or socket that a container names can be opened."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for kind, most in ((resource.RLIMIT_DATA, byte_count), (resource.RLIMIT_CPU, seconds)):
        with suppress(ValueError):  # A lower limit holds already.
            resource.setrlimit(kind, (most, most))


def _audio_frames(container: InputContainer) -> Iterator[AudioFrame]:
    stream = container.streams.audio[0]
    stream.codec_context.thread_count = 1
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            # Among an MP3's frames lie tags and padding, and a WAV can be cut within a sample.
            if not stream.codec_context.codec.canonical_name.startswith(("mp3", "pcm")):
                raise


def _form_of(frame: AudioFrame) -> tuple[str, int, str, int]:
    return frame.format.name, frame.sample_rate, frame.layout.name, frame.layout.nb_channels


def _write_frame(frame: VideoFrame) -> None:
    [plane] = frame.reformat(format="rgb24", threads=1).planes
    _write(size=[frame.width, frame.height], stride=plane.line_size, rotation=frame.rotation)
    sys.stdout.buffer.write(memoryview(plane)[: plane.line_size * frame.height])


def _write(**fields: Any) -> None:
    sys.stdout.buffer.write(json.dumps(fields).encode() + b"\n")


def _refuse(reason: str) -> NoReturn:
    _write(refusal=reason)
    sys.exit()


if __name__ == "__main__":
    main()
