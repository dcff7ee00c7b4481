"""The manifests, before a real API server on loopback. There is no node, so no pod runs."""

import json
import shutil
import subprocess

import pytest
import trustme
import yaml

from tests.services.pods import ROOT, Pod, environment, eventually, free_port, run_twinpod

MANIFESTS = ROOT / "deploy/kubernetes"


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
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    with Pod(etcd, environment({}), tmp_path), Pod(server, environment({}), tmp_path) as api:
        eventually(lambda: api.process.poll() or run("get", "--raw=/readyz").stdout == "ok")
        assert api.process.poll() is None, api.output
        yield run
        api.process.kill()


def test_the_api_server_takes_the_manifests_under_its_strictest_policy(kubectl):
    kubectl("create", "namespace", "strict").check_returncode()
    policy = "pod-security.kubernetes.io/warn=restricted"
    kubectl("label", "namespace", "strict", policy).check_returncode()
    flags = ["--namespace=strict", "--validate=strict", "--warnings-as-errors", "--output=json"]
    result = kubectl("apply", "-k", MANIFESTS, *flags)
    assert result.returncode == 0, result.stderr
    kinds = {each["kind"] for each in json.loads(result.stdout)["items"]}
    assert {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"} <= kinds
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
