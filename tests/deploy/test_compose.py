"""docker-compose.yml, with no Docker engine: each service's command runs as a local process."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from tests.services.pods import (
    DEADLINE_SECONDS,
    ROOT,
    TWINPOD,
    Pod,
    environment,
    free_port,
    run_twinpod,
    text_of,
)

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
NO_GPU = yaml.load((ROOT / "deploy/no-gpu.yml").read_text(), yaml.BaseLoader)["services"]


def with_defaults(text):
    return re.sub(r"\$\{\w+:-(.*?)\}", r"\1", text)


def variables_of(service):
    return {name: with_defaults(value) for name, value in service["environment"].items() if value}


def instruction(service, name):
    dockerfile = (ROOT / service["build"]["dockerfile"]).read_text()
    return json.loads(re.search(rf"^{name} (.*)", dockerfile, re.MULTILINE)[1])


class Loopback:
    """Stands for the Compose network: every host is this machine, and every port a free one."""

    def __init__(self):
        self.ports = {"50051": free_port(), "50052": free_port(), "8000": free_port()}

    def translate(self, argument):
        argument = re.sub(r"(?<==)(0\.0\.0\.0|engine(?=:))", "127.0.0.1", argument)
        return re.sub(r"5005[12]|8000", lambda port: str(self.ports[port[0]]), argument)

    def start(self, service, **changes):
        assert instruction(service, "ENTRYPOINT") == ["twinpod"]
        variables = variables_of(service) | changes
        return Pod([*TWINPOD, *map(self.translate, service["command"])], environment(variables))

    def is_healthy(self, service):
        form, program, *arguments = service["healthcheck"]["test"]
        assert (form, program) == ("CMD", "twinpod")
        return run_twinpod(*map(self.translate, arguments)).returncode == 0


@pytest.mark.slow
def test_the_services_turn_healthy_and_answer_on_the_published_port():
    network, engine, tokenizer = Loopback(), SERVICES["engine"], SERVICES["tokenizer"]
    with network.start(tokenizer) as pod:
        assert not network.is_healthy(tokenizer)
        with network.start(engine, **NO_GPU["engine"]["environment"]):
            chat = [{"role": "user", "content": "What is the capital of France?"}]
            reply = pod.client.generate(chat, max_tokens=12, sampling={"temperature": 0})
            assert "Paris" in text_of(reply)
            http_port = pod.url.rpartition(":")[2]
            assert network.is_healthy(engine)
            assert network.is_healthy(tokenizer)

    published = [network.translate(port.rpartition(":")[2]) for port in SERVICES["proxy"]["ports"]]
    assert published == [pod.port, http_port]


def test_an_engine_that_finds_no_gpu_exits(smollm_folder):
    variables = {"CUDA_VISIBLE_DEVICES": "", "TWINPOD_MODEL": str(smollm_folder)}
    with Loopback().start(SERVICES["engine"], **variables) as engine:
        assert engine.process.wait(DEADLINE_SECONDS) != 0
        assert "finds no GPU" in engine.output


def test_only_tokenizer_pods_share_a_network_with_the_engine():
    networks = {name: set(each.get("networks", ["default"])) for name, each in SERVICES.items()}
    assert {name for name in networks if networks[name] & networks["engine"]} == {
        "engine",
        "tokenizer",
    }
    assert networks["proxy"] & networks["tokenizer"]


def test_no_service_is_killed_while_a_pod_may_still_drain():
    def drain(pod):
        variables = variables_of(SERVICES[pod])
        return int(variables.get("TWINPOD_DRAIN_DELAY", 0)) + int(
            variables["TWINPOD_DRAIN_TIMEOUT"]
        )

    longest = max(drain("engine"), drain("tokenizer"))
    for service in SERVICES.values():
        assert int(service["stop_grace_period"].removesuffix("s")) > longest >= 3600


def test_pods_listen_for_each_other_but_only_loopback_is_published():
    assert all("--host=0.0.0.0" in SERVICES[pod]["command"] for pod in ("engine", "tokenizer"))
    assert "ports" not in SERVICES["tokenizer"]  # or it could not be scaled
    published = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert list(map(with_defaults, published)) == ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]


def services_with(*overlay):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    command = ["docker-compose", "-f", "docker-compose.yml", *overlay, "config", "--format=json"]
    variables = os.environ | {"MODEL": "acme/model"}
    output = subprocess.check_output(command, cwd=ROOT, env=variables, timeout=DEADLINE_SECONDS)
    return json.loads(output)["services"]


@pytest.mark.parametrize(("overlay", "has_gpu"), [([], True), (["-f", "deploy/no-gpu.yml"], False)])
def test_compose_accepts_the_files(overlay, has_gpu):
    engine = services_with(*overlay)["engine"]
    assert engine["environment"]["TWINPOD_MODEL"] == "acme/model"
    assert ("nvidia" in json.dumps(engine)) is has_gpu
    assert engine["environment"]["TWINPOD_DEVICE"] == ("cuda" if has_gpu else "cpu")


def test_the_split_has_what_cuda_ipc_needs_and_a_gpu_for_each_engine():
    services = services_with("-f", "deploy/disaggregated.yml")
    engines = services["engine"], services["prefill"]
    for engine in engines:
        [gpus] = engine["deploy"]["resources"]["reservations"]["devices"]
        assert gpus["device_ids"] == ["0", "1"]
        assert engine["pid"] == engine["ipc"] == "service:namespaces"
    visible = [engine["environment"]["CUDA_VISIBLE_DEVICES"] for engine in engines]
    assert visible == ["0,1", "1,0"]
