"""The project as pip installs it, away from the checkout. Its dependencies are this Python's."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.services.pods import ROOT, Pod

CONFIG = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "vocab_size": 131_072,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}


def python(*arguments):
    subprocess.run([sys.executable, "-m", *arguments], check=True)


@pytest.fixture
def source(tmp_path):
    """What an image's build is given: the names that .dockerignore lets through."""
    source = tmp_path / "source"
    source.mkdir()
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            copy = shutil.copytree if (ROOT / line[1:]).is_dir() else shutil.copy
            copy(ROOT / line[1:], source / line[1:])
    return source


def as_wheel(source):
    python("build", "--no-isolation", source)  # The wheel is built from the source distribution.
    [wheel] = source.glob("dist/*.whl")
    return wheel


def as_git_url(source):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Everything"]):
        subprocess.run([*git, *arguments], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.slow)])
def test_an_installed_copy_is_whole_and_serves(package, source, tekken_file, tmp_path):
    site, model = tmp_path / "site", tmp_path / "model"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    python("pip", "install", *offline, "--target", site, package(source))

    files = [file.relative_to(source).parts[1:] for file in source.glob("*/twinpod*/**/*.*")]
    assert len(files) > 100
    assert [f for f in files if "__pycache__" not in f and not site.joinpath(*f).exists()] == []

    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG))
    shutil.copy(tekken_file, model / "tekken.json")
    command = [site / "bin/twinpod", "serve", "model", "--load-format=dummy", "--port=0"]
    command.append("--http-port=0")
    with Pod(command, os.environ | {"PYTHONPATH": str(site)}, tmp_path) as server:
        [part] = server.client.generate(
            [131_071], max_tokens=3, ignore_eos=True, whole_choices=True
        )
    assert len(part.token_ids) == 3
