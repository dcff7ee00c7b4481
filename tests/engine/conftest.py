"""A tiny Mistral and a tiny BERT, saved once."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.engine.driving import start_on_cpu
from tests.tiny_models import save_tiny_model


@dataclass(frozen=True)
class Saved:
    folder: Path
    reference: torch.nn.Module


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    return Saved(folder, save_tiny_model(folder, "mistral"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return Saved(folder, save_tiny_model(folder, "bert"))


@pytest.fixture
def engine(mistral):
    return start_on_cpu(mistral.folder)


@pytest.fixture
def folder(mistral, tmp_path):
    """A copy of the Mistral, to edit."""
    return shutil.copytree(mistral.folder, tmp_path / "copy")
