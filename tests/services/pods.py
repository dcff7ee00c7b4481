"""Real processes on loopback, and ways to look at them from outside."""

import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import grpc
import httpx2
import psutil
import pytest
from google.rpc.error_details_pb2 import BadRequest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_status import rpc_status
from prometheus_client.parser import text_string_to_metric_families

from twinpod import Client
from twinpod.transport import channel_options
from twinpod.v1.engine_pb2 import Hello, Inputs, LinkRequest
from twinpod.v1.engine_pb2_grpc import EngineServiceStub
from twinpod.v1.prompt_pb2 import Prompt
from twinpod_services.link.messages import PROTOCOL_VERSION

ROOT = Path(__file__).parents[2]
TWINPOD = [sys.executable, "-m", "twinpod_services"]
ENGINE_EXTRA = ["torch", "triton", "transformers", "safetensors", "psutil"]
DEADLINE_SECONDS = 240  # only ends a hang, and sooner than pytest's timeout, which ends the worker


def eventually(condition, seconds=DEADLINE_SECONDS):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not hold within {seconds} seconds"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environment(changes):
    folders = ["protos", "tokenizers", "kernels", "engine", "services"]
    path = [changes.get("PYTHONPATH"), *(str(ROOT / folder) for folder in folders)]
    path.append(os.environ.get("PYTHONPATH"))
    # Several pods share the cores, where PyTorch's threads would spin while waiting for each other.
    ours = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "OMP_NUM_THREADS": "1"}
    return os.environ | {"TWINPOD_HTTP_PORT": "0", "TWINPOD_DRAIN_TIMEOUT": "0"} | changes | ours


def run_twinpod(*arguments, input="", **changes):
    command = [*TWINPOD, *map(str, arguments)]
    return subprocess.run(
        command,
        input=input,
        capture_output=True,
        text=True,
        env=environment(changes),
        timeout=DEADLINE_SECONDS,
    )


def only_line(result):
    """The one line that a failed command must have printed."""
    assert result.returncode != 0
    [line] = (result.stdout + result.stderr).splitlines()
    return line


def without_modules(folder, *names):
    """Environment variables under which no Python process can import these modules."""
    lines = ["import sys", *(f"sys.modules[{name!r}] = None" for name in names)]
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": str(folder)}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def has_loaded_torch(process):
    try:
        return any("libtorch" in region.path for region in process.memory_maps())
    except psutil.NoSuchProcess:
        return False


class Pod(ExitStack):
    def __init__(self, command, variables, folder=ROOT):
        super().__init__()
        self._log = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=self._log,
            stderr=self._log,
            env=variables,
            cwd=folder,
            start_new_session=True,
        )
        self.callback(self._stop)

    def _stop(self):
        """pytest's timeout ends with a test's failure, so this needs a limit of its own."""
        self.process.terminate()
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.signal_all(signal.SIGKILL)
            raise

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for_output(self, pattern):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.output)
            assert match or running, self.output
            return match

        return eventually(found)

    @cached_property
    def address(self):
        return self.wait_for_output(r"is ready at (\S+)")[1]

    @cached_property
    def url(self):
        return self.wait_for_output(r"is ready at \S+ and (\S+)")[1]

    @property
    def port(self):
        return self.address.rpartition(":")[2]

    @cached_property
    def client(self):
        return self.enter_context(Client(self.address))

    def signal_all(self, number):
        """The command has a process group of its own."""
        os.killpg(self.process.pid, number)

    def processes(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def listeners(self):
        """The address at which each process of the command serves gRPC, by process."""
        http_port = int(self.url.rpartition(":")[2])
        return {
            process: f"127.0.0.1:{connection.laddr.port}"
            for process in self.processes()
            for connection in process.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN and connection.laddr.port != http_port
        }

    def inner_engine(self):
        """The process and the address of the engine pod of `twinpod serve`."""
        public = self.address
        [engine] = [item for item in self.listeners().items() if item[1] != public]
        return engine


def start(command, *arguments, port=0, **changes):
    return Pod([*TWINPOD, command, *arguments, "--port", port], environment(changes))


@contextmanager
def start_split(model, *flags):
    """Give a tokenizer pod before a prefill and a decode engine, and a reader of the latter's
    metrics. Pages move through the GPU or over loopback, unless the environment says otherwise.
    """
    ucx = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp,cuda_copy,cuda_ipc"} | os.environ
    roles = ["--role=prefill"], ["--role=decode", f"--metrics-port={(port := free_port())}"]
    with ExitStack() as stack:
        engines = [
            stack.enter_context(start("engine", model, "--enable-kv-transfer", *own, *flags, **ucx))
            for own in roles
        ]
        pod = stack.enter_context(start("tokenizer", *(f"--engine={e.address}" for e in engines)))
        wait_for_engines(pod, len(engines))
        yield pod, lambda name: metrics_of(f"http://127.0.0.1:{port}")(f"engine_{name}")


def start_scripted_engine(folder, port=0, **settings):
    module = "tests.services.scripted_engine"
    return Pod([sys.executable, "-m", module, folder, port, json.dumps(settings)], environment({}))


def health(address, service=""):
    with grpc.insecure_channel(address, channel_options()) as channel:
        reply = HealthStub(channel).Check(
            HealthCheckRequest(service=service), wait_for_ready=True, timeout=DEADLINE_SECONDS
        )
    return HealthCheckResponse.ServingStatus.Name(reply.status)


class RawLink(ExitStack):
    """A link to an engine pod, spoken message by message."""

    def __init__(self, address, protocol_version=PROTOCOL_VERSION):
        super().__init__()
        self.channel = self.enter_context(grpc.insecure_channel(address, channel_options()))
        self.requests = queue.SimpleQueue()
        self.callback(self.requests.put, None)
        self.responses = EngineServiceStub(self.channel).Link(iter(self.requests.get, None))
        self.requests.put(LinkRequest(hello=Hello(protocol_version=protocol_version)))

    def send(self, *submissions, cancels=()):
        self.requests.put(LinkRequest(inputs=Inputs(submissions=submissions, cancels=cancels)))

    def frames(self):
        return (response.frame for response in self.responses if response.HasField("frame"))

    def next_ending(self):
        return next(ending for frame in self.frames() for ending in frame.endings)


def engine_load(address):
    with RawLink(address) as link:
        return next(link.frames()).load


def wait_for_requests(address, count):
    def holds():
        load = engine_load(address)
        return load.running_count + load.waiting_count == count

    eventually(holds)


@contextmanager
def refused(field, saying="", code=grpc.StatusCode.INVALID_ARGUMENT):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() is code, caught.value.details()
    assert saying in caught.value.details()
    if field:
        detail = BadRequest()
        assert rpc_status.from_call(caught.value).details[0].Unpack(detail)
        assert [violation.field for violation in detail.field_violations] == [field]


def ids_of(parts, index=0):
    return [token for part in parts if part.index == index for token in part.token_ids]


def text_of(parts, index=0):
    return "".join(part.text for part in parts if part.index == index)


def calls_of(parts):
    """The tool calls of a stream, joined, in the form that a message takes them back."""
    calls = {}
    for delta in (delta for part in parts for delta in part.tool_calls):
        begun = {"id": delta.id, "name": delta.name, "arguments": ""}
        calls.setdefault(delta.index, begun)["arguments"] += delta.arguments
    return list(calls.values())


def saying(client, text):
    """The salt that makes the scripted engine reply with a text."""
    ids = client.tokenize(Prompt(text=text, add_special_tokens=False)).token_ids
    return " ".join(["say", *map(str, ids)])


def metrics_of(url, **settings):
    """A function from a sample's name and some labels to the sum of those that match."""
    text = httpx2.get(f"{url}/metrics", **settings).raise_for_status().text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    return lambda name, **labels: sum(
        each.value
        for each in samples
        if each.name == f"twinpod_{name}" and labels.items() <= each.labels.items()
    )


def wait_for_engines(pod, count):
    eventually(lambda: metrics_of(pod.url)("linked_engines") == count)
