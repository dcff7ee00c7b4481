import json

import pytest

from twinpod_tokenizers.bundle import Bundle
from twinpod_tokenizers.errors import BundleError
from twinpod_tokenizers.generation_defaults import GenerationDefaults
from twinpod_tokenizers.vocabulary import Vocabulary


def defaults(generation_config, config=None, eos_id=None):
    files = {"generation_config.json": generation_config, "config.json": config or {}}
    bundle = Bundle({name: json.dumps(value).encode() for name, value in files.items()})
    return GenerationDefaults.from_bundle(bundle, Vocabulary([], {}, eos_id=eos_id))


def test_smollm_gives_only_its_end_of_turn(smollm_folder, tokenizer_of):
    vocabulary = tokenizer_of("smollm").vocabulary
    found = GenerationDefaults.from_bundle(Bundle.from_folder(smollm_folder), vocabulary)
    assert found == GenerationDefaults(eos_ids={2})


def test_every_files_end_of_sequence_counts():
    config = {"eos_token_id": 0, "text_config": {"eos_token_id": [4, -1]}}
    assert defaults({"eos_token_id": [7, 8]}, config, eos_id=2).eos_ids == {0, 2, 4, 7, 8}


def test_sampling_settings_are_read_and_zero_is_not_absent():
    settings = {"temperature": 0.6, "top_k": 0, "top_p": 0.9, "min_p": 0, "repetition_penalty": 1.1}
    assert defaults(settings) == GenerationDefaults(**settings)


def test_a_model_that_asks_not_to_sample_is_greedy():
    assert defaults({"do_sample": False, "temperature": 0.6}).temperature == 0
    assert defaults({"do_sample": True}).temperature is None


@pytest.mark.parametrize(
    "settings", [{"temperature": "hot"}, {"top_k": float("nan")}, {"eos_token_id": "</s>"}]
)
def test_a_setting_of_the_wrong_type_is_named(settings):
    with pytest.raises(BundleError, match=f"generation_config.json: {next(iter(settings))}"):
        defaults(settings)
