"""What `serve`, `engine` and `tokenizer` do: check what is quick, fetch the model, run the pods."""

import logging
import re
import time
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

from twinpod_engine.options import EngineOptions
from twinpod_services.cli.fetching import fetch_model, fetch_tokenizer
from twinpod_services.cli.flags import ModelFlags
from twinpod_services.engine_pod.pod import engine_pod_jobs, load_engine
from twinpod_services.errors import FatalError
from twinpod_services.model_source import ModelSource
from twinpod_services.ports import Port
from twinpod_services.processes import Job, prepare_process, run_jobs
from twinpod_services.tokenizer_pod.image_access import ImageAccess
from twinpod_services.tokenizer_pod.pod import WorkerOptions, run_worker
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
        require_engine_extra()
        check_tool_parsers(parsers)
        source, options = fetch_model(model, flags, options)
        link_port = Port.claim("127.0.0.1", 0)
        # Given the model, the workers load its tokenizer while the engine loads its weights.
        workers = self._worker_jobs(
            WorkerOptions(
                source=source, engines=[link_port.address], parsers=parsers, access=access
            )
        )
        self._run(source.name, workers + _engine_jobs(source, options, link_port))

    def engine_pod(self, model: str, flags: ModelFlags, options: EngineOptions) -> None:
        require_engine_extra()
        source, options = fetch_model(model, flags, options)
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
            source=None if model is None else fetch_tokenizer(model, flags),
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
    return engine_pod_jobs(
        partial(load_engine, source.folder, options), source, port, options.allow_lora_updates
    )


def require_engine_extra() -> None:
    if missing := [name for name in _ENGINE_EXTRA if find_spec(name) is None]:
        raise FatalError(f"the engine needs {', '.join(missing)}: pip install 'twinpod[engine]'")
