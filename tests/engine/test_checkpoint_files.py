"""Which of a repository's files are fetched for an engine."""

from twinpod_engine.checkpoint_files import checkpoint_file_names

SETTINGS = ["1_Pooling/config.json", "config.json", "modules.json"]
SHARDED = [
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "model.safetensors.index.json",
]
OTHERS = ["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "README.md"]


def test_of_two_layouts_only_that_of_transformers_is_taken():
    assert checkpoint_file_names(OTHERS + SHARDED + SETTINGS, "auto") == SETTINGS + SHARDED


def test_a_whole_file_makes_the_shards_needless():
    names = [*SHARDED, "model.safetensors", *SETTINGS]
    assert checkpoint_file_names(names, "auto") == [*SETTINGS, "model.safetensors"]


def test_dummy_weights_need_only_the_settings():
    assert checkpoint_file_names(OTHERS + SHARDED + SETTINGS, "dummy") == SETTINGS
