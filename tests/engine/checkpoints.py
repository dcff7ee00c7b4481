"""Changes a saved checkpoint, into another published form or a broken one."""

import json
from contextlib import contextmanager

from safetensors.torch import load_file, save_file


@contextmanager
def editing_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def editing_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    path.unlink()  # a model may still have the old file mapped
    save_file(tensors, path, metadata={"format": "pt"})


def add_pooling(folder, settings, more_modules=()):
    """Write the files that sentence-transformers adds to a model."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {name: name for name in more_modules}
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{name}"}
        for name, path in paths.items()
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
