"""The manifests, before a real API server on loopback. There is no node, so no pod runs."""

import json
import shutil
import subprocess

import pytest
import trustme
import yaml
from torch.distributed.run import get_args_parser

from tests.services.pods import (
    DEADLINE_SECONDS,
    ROOT,
    Pod,
    environment,
    eventually,
    free_port,
    run_twinpod,
)

MANIFESTS = ROOT / "deploy/kubernetes"
ENGINES = ["engine.yaml", "engine-on-two-machines.yaml"]


@pytest.fixture
def kubectl(tmp_path):
    if not all(map(shutil.which, ["etcd", "kube-apiserver", "kubectl"])):
        pytest.skip("needs etcd, kube-apiserver and kubectl")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "server.pem"
    )
    (tmp_path / "tokens.csv").write_text("token,admin,admin,system:masters\n")
    store, port = f"http://127.0.0.1:{free_port()}", free_port()
    etcd = [
        *("etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
    ]
    server = [
        *("kube-apiserver", f"--etcd-servers={store}", "--token-auth-file=tokens.csv"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        *(f"--tls-cert-file={pem}", f"--tls-private-key-file={pem}"),
        *(f"--service-account-key-file={pem}", f"--service-account-signing-key-file={pem}"),
        *("--service-account-issuer=https://127.0.0.1", "--endpoint-reconciler-type=none"),
    ]

    def run(*arguments):
        flags = [f"--server=https://127.0.0.1:{port}", "--certificate-authority=ca.pem"]
        command = ["kubectl", *flags, "--token=token", "--cache-dir=cache", *map(str, arguments)]
        variables = environment({"KUBECONFIG": str(tmp_path / "none")})
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
        )

    with Pod(etcd, environment({}), tmp_path), Pod(server, environment({}), tmp_path) as api:
        eventually(lambda: api.process.poll() or run("get", "--raw=/readyz").stdout == "ok")
        assert api.process.poll() is None, api.output
        yield run
        api.process.kill()


@pytest.mark.parametrize("folder", ["kubernetes", "kubernetes-disaggregated"])
def test_the_api_server_takes_the_manifests_under_its_strictest_policy(kubectl, folder):
    kubectl("create", "namespace", "strict").check_returncode()
    policy = "pod-security.kubernetes.io/warn=restricted"
    kubectl("label", "namespace", "strict", policy).check_returncode()
    flags = ["--namespace=strict", "--validate=strict", "--warnings-as-errors", "--output=json"]
    result = kubectl("apply", "-k", MANIFESTS.with_name(folder), *flags)
    assert result.returncode == 0, result.stderr
    kinds = {each["kind"] for each in json.loads(result.stdout)["items"]}
    assert {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"} <= kinds
    assert "NetworkPolicy" in kinds
    result = kubectl("apply", "-f", MANIFESTS / "engine-on-two-machines.yaml", *flags)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("pod", ["engine", "tokenizer"])
def test_selectors_find_their_pods_and_the_flags_exist(pod):
    deployment, service, *_, budget = yaml.safe_load_all((MANIFESTS / f"{pod}.yaml").read_text())
    template = deployment["spec"]["template"]
    labels = template["metadata"]["labels"]
    assert service["spec"]["selector"] == budget["spec"]["selector"]["matchLabels"] == labels
    [container] = template["spec"]["containers"]
    assert run_twinpod(*container["args"], "--help").returncode == 0


def test_torchrun_starts_as_many_ranks_as_the_engine_expects():
    pods, *_ = yaml.safe_load_all((MANIFESTS / "engine-on-two-machines.yaml").read_text())
    [container] = pods["spec"]["template"]["spec"]["containers"]
    machines, gpus = pods["spec"]["replicas"], container["resources"]["limits"]["nvidia.com/gpu"]
    assert {f"--nnodes={machines}", f"--nproc-per-node={gpus}"} < set(container["command"])
    assert f"--tensor-parallel-size={machines * gpus}" in container["args"]
    assert run_twinpod(*container["args"], "--help").returncode == 0


def objects_in(*names):
    return [each for name in names for each in yaml.safe_load_all((MANIFESTS / name).read_text())]


def pod_in(name):
    return objects_in(name)[0]["spec"]["template"]


def flags_of(pod):
    [container] = pod["spec"]["containers"]
    words = [*container.get("command", []), *container["args"]]
    return dict(word.split("=") for word in words if "=" in word)


@pytest.mark.parametrize("name", ENGINES)
def test_an_engine_demands_cuda_and_has_shared_memory(name):
    pod = pod_in(name)
    [container] = pod["spec"]["containers"]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert flags_of(pod)["--device"] == "cuda"
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"


@pytest.mark.parametrize("name", [*ENGINES, "tokenizer.yaml"])
def test_no_pod_is_killed_while_it_may_still_drain(name):
    pod = pod_in(name)
    flags, grace = flags_of(pod), pod["spec"]["terminationGracePeriodSeconds"]
    drain = int(flags.get("--drain-delay", 0)) + int(flags["--drain-timeout"])
    assert grace > drain >= 3600
    if command := pod["spec"]["containers"][0].get("command"):
        torchrun = get_args_parser().parse_args(
            [w.replace("$(POD_INDEX)", "0") for w in command[1:]]
        )
        assert grace > torchrun.shutdown_timeout > drain


def callers_admitted(objects, pod, port):
    """Which of a few callers the NetworkPolicies let in, by Kubernetes' rules for ingress."""
    callers = {
        "tokenizer": ("ours", pod_in("tokenizer.yaml")["metadata"]["labels"]),
        "engine": ("ours", pod_in("engine.yaml")["metadata"]["labels"]),
        "neighbour": ("ours", {}),
        "another namespace's tokenizer": ("other", pod_in("tokenizer.yaml")["metadata"]["labels"]),
        "prometheus": ("monitoring", {}),
    }

    def selects(selector, labels):
        return selector.get("matchLabels", {}).items() <= labels.items()

    def is_peer(peer, namespace, labels):
        own = {"matchLabels": {"kubernetes.io/metadata.name": "ours"}}
        return selects(peer.get("podSelector", {}), labels) and selects(
            peer.get("namespaceSelector", own), {"kubernetes.io/metadata.name": namespace}
        )

    policies = [each["spec"] for each in objects if each["kind"] == "NetworkPolicy"]
    policies = [p for p in policies if selects(p["podSelector"], pod["metadata"]["labels"])]
    assert policies, "a pod that no policy selects admits everyone"
    return {
        name
        for name, caller in callers.items()
        for policy in policies
        for rule in policy["ingress"]
        if "ports" not in rule or {"port": port} in rule["ports"]
        if "from" not in rule or any(is_peer(peer, *caller) for peer in rule["from"])
    }


@pytest.mark.parametrize(("name", "ranks"), [(ENGINES[0], set()), (ENGINES[1], {"engine"})])
def test_each_port_admits_only_those_that_need_it(name, ranks):
    [kustomization] = objects_in("kustomization.yaml")
    objects = objects_in(*(name if n == "engine.yaml" else n for n in kustomization["resources"]))
    engine, tokenizer = pod_in(name), pod_in("tokenizer.yaml")

    assert callers_admitted(objects, engine, 50052) == {"tokenizer", *ranks}
    assert callers_admitted(objects, engine, 29500) == ranks
    assert callers_admitted(objects, engine, 9090) == {"prometheus", *ranks}
    assert callers_admitted(objects, tokenizer, 9090) == {"prometheus"}
    for port in (50051, 8000):
        assert "another namespace's tokenizer" in callers_admitted(objects, tokenizer, port)


@pytest.mark.parametrize("name", [*ENGINES, "tokenizer.yaml"])
def test_prometheus_is_sent_to_the_port_that_takes_no_key(name):
    pod = pod_in(name)
    notes = [each["metadata"].get("annotations", {}) for each in [pod, *objects_in(name)]]
    ports = [note["prometheus.io/port"] for note in notes if "prometheus.io/scrape" in note]
    assert ports == [flags_of(pod)["--metrics-port"]] == ["9090"]
