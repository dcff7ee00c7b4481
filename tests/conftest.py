"""Real models and tokenizer files, shared by every part's tests."""

from importlib.resources import files
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download


def download(name):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    folder = snapshot_download(
        name, allow_patterns=patterns, ignore_patterns=["onnx/*", "openvino/*", "runs/*"]
    )
    return Path(folder)


@pytest.fixture(scope="session")
def smollm_folder():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def minilm_folder():
    return download("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def e5_folder():
    return download("intfloat/e5-small-v2")


@pytest.fixture(scope="session")
def tekken_file():
    return Path(str(files("mistral_common") / "data/tekken_240911.json"))
