"""--deterministic, bit for bit: on a GPU, on the CPU, and with Triton's kernels interpreted."""

from dataclasses import replace

import pytest
from transformers import AutoModelForSequenceClassification

from tests.engine.checkpoints import add_pooling
from tests.engine.driving import GREEDY, embedding, serve
from tests.engine.hearing import SOUNDS, intake_for, sequence_to_sequence
from tests.engine.on_triton.disturbances import DISTURBANCES, Trial, neighbours, trace
from tests.engine.on_triton.rigs import GPU, INTERPRETER, noting_compiles, save_checkpoint
from tests.engine.on_triton.test_encoder_decoders import sizes_for
from tests.engine.seeing import Prompter
from tests.kernels.tensor_cores import summing_in_order
from tests.pictures import noise
from tests.tiny_encoder_decoders import save_encoder_decoder
from tests.tiny_models import OTHER_DECODERS
from tests.tiny_vision_models import save_vision_model
from twinpod_engine.api.options import EngineOptions
from twinpod_engine.startup.start import start_engine

CPU = replace(INTERPRETER, decoder_sizes={}, encoder_sizes={})
MACHINES = [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]
DENSE = {"architecture": "mistral", "sliding_window": None}
# Each has the checkpoint's settings, and then the engine's options.
MODELS = {
    "dense": (DENSE, {}),
    "experts and windows": (OTHER_DECODERS["gpt-oss"] | {"swiglu_limit": 7.0}, {}),
    "experts and QK-norm": (OTHER_DECODERS["qwen3 moe"], {}),
    "soft caps": (OTHER_DECODERS["gemma 2"], {}),
    "shared caches": (OTHER_DECODERS["gemma 4 e2b"], {}),
    "alibi": (OTHER_DECODERS["falcon rw"], {"adapted": False}),
    "fp8": (DENSE, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "int4 experts": (
        OTHER_DECODERS["qwen3 moe"] | {"moe_intermediate_size": 128},
        {"quantization": "int4"},
    ),
}


def save_model(machine, folder, settings):
    """On a GPU, the matrices are large enough for every GEMM, and a window spans several pages."""
    sizes = {k: v for k, v in machine.decoder_sizes.items() if k != "head_dim" or settings is DENSE}
    window = {"sliding_window": 5 * machine.page + 1} if settings.get("sliding_window") else {}
    if "vocab_size_per_layer_input" in settings:
        sizes.pop("vocab_size", None)
    if machine.device == "cpu" and "hidden_size_per_layer_input" in settings:
        settings = settings | {"hidden_size_per_layer_input": 0}
    return save_checkpoint(machine, folder, **sizes | settings | window)


@pytest.fixture(scope="module", params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture(
    scope="module",
    params=[
        name if name == "dense" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS
    ],
)
def trial(request, machine, tmp_path_factory):
    settings, options = MODELS[request.param]
    checkpoint = save_model(machine, tmp_path_factory.mktemp("model"), settings)
    return Trial(machine, checkpoint, deterministic=True, **options)


@pytest.fixture(scope="module")
def dense(machine, tmp_path_factory):
    return save_model(machine, tmp_path_factory.mktemp("dense"), DENSE)


@pytest.fixture(scope="module")
def ordinary(machine, dense):
    return Trial(machine, dense)


@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_a_request_keeps_its_bits(trial, disturbance):
    assert list(disturbance(trial)) == list(map(trace, trial.alone))


@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_without_the_mode_it_does_not(ordinary, disturbance):
    assert list(disturbance(ordinary)) != list(map(trace, ordinary.alone))


def test_the_mode_gives_the_tokens_of_transformers_and_compiles_only_at_the_start(machine, dense):
    trial, compiled = Trial(machine, dense, adapted=False, deterministic=True), []
    greedy = [replace(s, task=replace(s.task, sampling=GREEDY)) for s in trial.submissions()]
    with noting_compiles(compiled):
        replies = trial.serve(trial.roomy, greedy, trial.strangers(2, pages=2))
    dense.assert_greedy(replies)
    assert compiled == []


@pytest.mark.slow
def test_the_interpreted_kernels_keep_the_bits_too(tmp_path):
    pytest.importorskip("triton")
    from twinpod_kernels.invariant.dispatch_triton import invariant_triton_kernels

    machine = replace(INTERPRETER, dtype="float16", page=1)
    checkpoint = save_model(machine, tmp_path, DENSE | {"num_hidden_layers": 1})
    with summing_in_order():
        trial = Trial(machine, checkpoint, invariant_triton_kernels())
        assert list(neighbours(trial)) == list(map(trace, trial.alone))


def start(machine, folder, intake=None, deterministic=True):
    options = EngineOptions(
        device=machine.device,
        dtype=machine.dtype,
        block_size=machine.page,
        max_num_seqs=8,
        max_num_batched_tokens=max(16 * machine.page, 40),
        num_gpu_blocks_override=400,
        enable_prefix_caching=False,
        deterministic=deterministic,
    )
    return start_engine(folder, options, intake=intake)


def assert_same_alone_and_together(engine, make_submissions, pixels):
    alone = [serve(engine, each, pixels=pixels)[0] for each in make_submissions()]
    together = serve(engine, *make_submissions(), pixels=pixels)
    assert all(reply.logprobs for reply in alone)
    assert list(map(trace, together)) == list(map(trace, alone))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["flan-t5", "bart", "whisper"])
def test_an_encoder_decoder_keeps_its_bits(machine, tmp_path, family):
    config = save_encoder_decoder(tmp_path, family, **sizes_for(machine, family)).config

    def submissions():
        return [sequence_to_sequence(config, pages * machine.page + 1, 6) for pages in (0, 3, 17)]

    assert_same_alone_and_together(
        start(machine, tmp_path, intake_for(config)), submissions, SOUNDS
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_prompt_with_images_keeps_its_bits(machine, tmp_path, family):
    sizes = machine.decoder_sizes | {"max_position_embeddings": 64 * machine.page}
    prompter = Prompter(save_vision_model(tmp_path, family, **sizes))

    def submissions():
        return [prompter.submission("a" * n, noise(100, 45, n), "b") for n in (1, 9, 30)]

    engine = start(machine, tmp_path, prompter.intake)
    assert_same_alone_and_together(engine, submissions, prompter.pixels)


POOLING_MODELS = {
    "bert": {"architecture": "bert"},
    "a classifier with windows": {
        "architecture": "modernbert",
        "auto": AutoModelForSequenceClassification,
        "num_labels": 3,
    },
    "a decoder's mean": {"architecture": "mistral"},
}


@pytest.mark.parametrize("model", POOLING_MODELS)
def test_a_vector_keeps_its_bits_only_in_the_mode(machine, tmp_path, model):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    save_checkpoint(machine, tmp_path, **sizes | POOLING_MODELS[model])
    if model == "a decoder's mean":
        add_pooling(tmp_path, {"pooling_mode_mean_tokens": True})
    texts = [machine.tokens(pages) for pages in (0, 1.5, 4, 20.5, 3, 40)]

    def vectors(deterministic):
        engine = start(machine, tmp_path, deterministic=deterministic)
        alone = [serve(engine, embedding(text))[0] for text in texts]
        together = serve(engine, *map(embedding, texts))
        return [[list(reply.ending.embedding) for reply in each] for each in (alone, together)]

    (alone, together), (usual, usual_together) = vectors(True), vectors(False)
    assert alone == together
    assert usual != usual_together or machine is GPU  # In 16 bits, short texts can agree by luck.
    margin = 1e-4 if machine.dtype == "float32" else 0.2
    assert alone == [pytest.approx(vector, abs=margin) for vector in usual]
