"""What `serve`, `engine` and `tokenizer` do: check what is quick, fetch the model, run the pods."""

import logging
import os
import re
import time
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from twinpod_engine.checkpoint_files import checkpoint_file_names
from twinpod_engine.options import EngineOptions, LoadFormat
from twinpod_services.cli.flags import ModelFlags
from twinpod_services.engine_pod.pod import engine_pod_jobs, load_engine
from twinpod_services.errors import FatalError
from twinpod_services.hub import find_model
from twinpod_services.model_source import ModelSource
from twinpod_services.ports import Port
from twinpod_services.processes import Job, prepare_process, run_jobs
from twinpod_services.tokenizer_pod.image_access import ImageAccess
from twinpod_services.tokenizer_pod.pod import WorkerOptions, run_worker
from twinpod_tokenizers.bundle import bundle_file_names
from twinpod_tokenizers.errors import InvalidPromptError
from twinpod_tokenizers.json_text import parse_object
from twinpod_tokenizers.replies.choosing import check_tool_parsers
from twinpod_tokenizers.replies.options import ToolParserOptions

_log = logging.getLogger(__name__)

_ENGINE_EXTRA = ("torch", "transformers", "safetensors", "psutil")
_HOST_AND_PORT = re.compile(r"[^/\s,]+:\d+")


class Launch:
    """One command's claim on its ports, made before anything slow."""

    def __init__(
        self, host: str, port: int, http_port: int | None = None, workers: int = 1
    ) -> None:
        prepare_process()
        self._started_at = time.monotonic()
        self._workers = workers
        self._ports = [Port.claim(host, port, shared=workers > 1)]  # gRPC's, then any of HTTP
        if http_port is not None:
            self._ports.append(Port.claim(host, http_port, shared=workers > 1, flag="--http-port"))

    def both_pods(
        self,
        model: str,
        flags: ModelFlags,
        parsers: ToolParserOptions,
        access: ImageAccess,
        options: EngineOptions,
    ) -> None:
        _require_engine_extra()
        check_tool_parsers(parsers)
        source = _fetch(model, flags, options.load_format)
        link_port = Port.claim("127.0.0.1", 0)
        # Given the model, the workers load its tokenizer while the engine loads its weights.
        workers = self._worker_jobs(
            WorkerOptions(
                source=source, engines=[link_port.address], parsers=parsers, access=access
            )
        )
        self._run(source.name, workers + _engine_jobs(source, options, link_port))

    def engine_pod(self, model: str, flags: ModelFlags, options: EngineOptions) -> None:
        _require_engine_extra()
        source = _fetch(model, flags, options.load_format)
        self._run(
            f"The engine pod for {source.name}", _engine_jobs(source, options, self._ports[0])
        )

    def tokenizer_pod(
        self,
        model: str | None,
        flags: ModelFlags,
        parsers: ToolParserOptions,
        access: ImageAccess,
        engines: Sequence[str],
    ) -> None:
        check_tool_parsers(parsers)
        for address in engines:
            # gRPC takes anything for a name that may yet resolve, and would wait for ever.
            if not _HOST_AND_PORT.fullmatch(address):
                raise FatalError(f"--engine is {address!r}; it must be HOST:PORT")
        if model is None and not engines:
            raise FatalError("give a MODEL, or an --engine to learn it from")
        shapes_bundle = (flags.chat_template, flags.mm_processor_kwargs) != (None, None)
        if model is None and (shapes_bundle or flags.tokenizer_mode != "auto"):
            raise FatalError(
                "with no MODEL the tokenizer is the engine's: give --chat-template, "
                "--tokenizer-mode and --mm-processor-kwargs to `twinpod engine`"
            )
        options = WorkerOptions(
            source=None if model is None else _fetch(model, flags, load_format=None),
            served_name=flags.served_model_name,
            engines=engines,
            parsers=parsers,
            access=access,
        )
        if engines:
            _log.info("Waiting for an engine at %s", " or ".join(engines))
        self._run("The tokenizer pod", self._worker_jobs(options))

    def _worker_jobs(self, options: WorkerOptions) -> list[Job]:
        port, http_port = self._ports
        job = Job("tokenizer worker", partial(run_worker, options, port, http_port), self._ports)
        return [job] * self._workers

    def _run(self, subject: str, jobs: Sequence[Job]) -> None:
        def announce() -> None:
            seconds = time.monotonic() - self._started_at
            where = " and http://".join(port.address for port in self._ports)
            print(f"{subject} is ready at {where} ({seconds:.1f} s)", flush=True)

        run_jobs(jobs, announce)


def _engine_jobs(source: ModelSource, options: EngineOptions, port: Port) -> list[Job]:
    return engine_pod_jobs(partial(load_engine, source.folder, options), source, port)


def _require_engine_extra() -> None:
    if missing := [name for name in _ENGINE_EXTRA if find_spec(name) is None]:
        raise FatalError(f"the engine needs {', '.join(missing)}: pip install 'twinpod[engine]'")


def _fetch(model: str, flags: ModelFlags, load_format: LoadFormat | None) -> ModelSource:
    """With no `load_format`, only the tokenizer's files are fetched."""

    def select(names: list[str]) -> list[str]:
        checkpoint = checkpoint_file_names(names, load_format) if load_format else []
        return bundle_file_names(names, flags.tokenizer_mode) + checkpoint

    return ModelSource(
        name=flags.served_model_name or model,
        tokenizer_mode=flags.tokenizer_mode,
        chat_template=None if flags.chat_template is None else _read_template(flags.chat_template),
        image_overrides=_read_object("--mm-processor-kwargs", flags.mm_processor_kwargs),
        folder=find_model(model, select, flags.download_dir),
    )


def _read_object(flag: str, given: str | None) -> dict[str, Any]:
    try:
        return parse_object(flag, given or "")
    except InvalidPromptError as error:
        raise FatalError(f"{flag} {error.reason}") from None


def _read_template(given: str) -> str:
    # Unlike Path's, this test does not raise on a template that is too long to be a file's name.
    if not os.path.isfile(given) and ("{{" in given or "{%" in given):  # noqa: PTH113
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise FatalError(
            f"--chat-template is neither a template nor a readable file: {error}"
        ) from error
