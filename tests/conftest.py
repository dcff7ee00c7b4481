"""Real models and tokenizer files, and the devices that kernels run on."""

import os
import signal
from importlib.resources import files
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download


def pytest_addoption(pluginmanager):
    """These are read at import. No later hook runs before the other conftests' imports."""
    if pluginmanager.get_plugin("pytestconfig").known_args_namespace.markexpr != "gpu":
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ["USE_HUB_KERNELS"] = "NO"  # The reference is transformers' own code.


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def triton_kernels():
    pytest.importorskip("triton")
    from twinpod_kernels.kernel_set import triton_kernels

    return triton_kernels()


def download(name, weights=True):
    patterns = ["*.json", "*.txt"] + ["model.safetensors"] * weights
    folder = snapshot_download(
        name, allow_patterns=patterns, ignore_patterns=["onnx/*", "openvino/*", "runs/*"]
    )
    return Path(folder)


@pytest.fixture(scope="session")
def smollm_folder():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2_folder():
    return download("openai-community/gpt2")


@pytest.fixture(scope="session")
def smolvlm_folder():
    return download("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def minilm_folder():
    return download("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def e5_folder():
    return download("intfloat/e5-small-v2")


@pytest.fixture(scope="session")
def cross_encoder_folder():
    return download("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def tekken_file():
    return Path(str(files("mistral_common") / "data/tekken_240911.json"))
