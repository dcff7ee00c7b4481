"""A head drafts what its reference does, and the reply stays that of plain decoding."""

import json
import shutil
from functools import partial
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch import nn
from transformers import AutoConfig

from tests.engine.checkpoints import editing_json
from tests.engine.driving import (
    assert_refused,
    embedding,
    generation,
    random_tokens,
    serve,
    serve_with_preemption,
    start_on_cpu,
)
from tests.engine.reference import assert_greedy
from tests.other_formats import save_as_mistral_does
from tests.tiny_heads import FusingHead, add_mtp, add_tensors, recording_drafts, save_eagle3
from tests.tiny_models import MIXED_WINDOWS, OTHER_DECODERS, save_tiny_model
from twinpod_engine.api.submission import Sampling
from twinpod_kernels.sampling.reference import pack_settings, sample

PAGE, DRAFTS = 4, 3
FEW = dict.fromkeys((5, 6), 9.0)  # With so few likely tokens, drafts often hit and often miss.
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0, logit_bias=FEW),
    Sampling(temperature=2, seed=1, logit_bias=FEW),
]
ALWAYS = {"min_speculative_tokens": DRAFTS, "num_speculative_tokens": DRAFTS}


class Main(NamedTuple):
    folder: object
    model: nn.Module


@pytest.fixture(scope="module")
def main(tmp_path_factory):
    folder = tmp_path_factory.mktemp("main")
    return Main(folder, save_tiny_model(folder, "llama", num_hidden_layers=8))


def drawn(logits, sampling, first_position):
    for id, bias in sampling.logit_bias.items():
        logits[:, id] += bias
    settings = pack_settings(sampling.temperature, 0, 1, 0, sampling.seed, 0)
    settings = torch.tensor([settings] * len(logits), dtype=torch.int32)
    return sample(logits, settings, first_position + torch.arange(len(logits))).tolist()


def assert_drafts(main, draft_logits, page=PAGE, **source):
    """After chunked prefill, beside others, and after hits that end at a fork and at a reply."""
    engine = start_on_cpu(
        main.folder, max_num_batched_tokens=14, block_size=page, **ALWAYS, **source
    )
    prompt = random_tokens(6 * PAGE + 1)
    with recording_drafts() as proposals:
        first = [generation(random_tokens(17 + i), 16, how) for i, how in enumerate(SAMPLINGS[1:])]
        replies = serve(engine, generation(prompt, 9, SAMPLINGS[0]), *first)
        forked, turn = [*prompt[: 4 * PAGE], 9, 9], [*first[0].prompt, *replies[1].tokens, 9]
        replies += serve(engine, *(generation(each, 9, SAMPLINGS[1]) for each in (forked, turn)))

    samplings = {reply.submission.id: reply.submission.task.sampling for reply in replies}
    assert {proposal.id for proposal in proposals} == samplings.keys()
    for id, tokens, drafts in proposals:
        assert drafts == drawn(draft_logits(tokens, drafts), samplings[id], len(tokens))
    assert replies[-1].ending.cached_token_count == (len(turn) - 2) // page * page
    assert 0 < engine.load.accepted_draft_count < engine.load.draft_count
    assert_greedy(main.model, [*replies[:2], *replies[3:]])


def library_head(main, folder, tensors, **settings):
    layers = AutoConfig.from_pretrained(folder, attn_implementation="eager")
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layers,
        draft_vocab_size=len(tensors["lm_head.weight"]),
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DRAFTS)],
            default_proposal_method="greedy",
            verifier=VerifierConfig.from_pretrained(str(main.folder)),
        ),
        **settings,
    )
    head = Eagle3DraftModel(config).eval()
    for parameter in head.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(1, 0.2)
    renamed = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    assert not head.load_state_dict(renamed, strict=False).unexpected_keys
    head.load_verifier_weights()
    return head


@torch.no_grad()
def library_logits(main, head, tokens, drafts):
    """Its forward pass is for training, so it is given our drafts to go on from."""
    layers = head.config.eagle_aux_hidden_state_layer_ids or [2, 4, 5]
    states = main.model(torch.tensor([[*tokens[:-1], *drafts]]), output_hidden_states=True)
    ids, seen = torch.tensor([[*tokens[1:], *drafts]]), []
    with head.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits)):
        tapped = torch.cat([states.hidden_states[layer] for layer in layers], 2)
        head(tapped, ids, torch.zeros_like(ids), ttt_steps=len(drafts))
    known = torch.cat(seen)[:, len(tokens) - 2]
    if head.d2t is None:
        return known
    logits = torch.full((len(drafts), len(head.t2d)), -torch.inf)
    return logits.index_copy(1, torch.arange(len(head.d2t)) + head.d2t, known)


@pytest.mark.parametrize(
    ("known", "settings"),
    [
        (100, {"norm_before_residual": True}),
        (None, {"norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [0, 3, 7]}),
        (100, {"fc_norm": True, "norm_output": True}),
    ],
)
def test_eagle3_drafts_as_the_speculators_library_does(main, tmp_path, known, settings):
    head = library_head(main, tmp_path, save_eagle3(tmp_path, {}, known), **settings)
    head.save_pretrained(tmp_path / "saved")
    reference = partial(library_logits, main, head)
    assert_drafts(main, reference, speculate_model=str(tmp_path / "saved"))


@pytest.mark.parametrize("ids", [None, [0, 2, 6]])
def test_eagle3_loads_as_its_authors_and_specforge_save_it(main, tmp_path, ids):
    named = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": ids}} if ids else {}
    tensors = save_eagle3(tmp_path, {}, 100, **named)
    head = library_head(
        main, tmp_path, tensors, eagle_aux_hidden_state_layer_ids=ids and [id + 1 for id in ids]
    )
    assert_drafts(main, partial(library_logits, main, head), speculate_model=str(tmp_path))


def test_modelopt_nests_its_settings_and_vicunas_head_miscounts_its_blocks(main, tmp_path):
    tensors = save_eagle3(tmp_path, {}, 100)
    head = library_head(main, tmp_path, tensors, norm_output=True)
    with editing_json(tmp_path / "config.json") as settings:
        settings |= {"num_hidden_layers": 8, "eagle_config": {"return_hidden_post_norm": True}}
    assert_drafts(main, partial(library_logits, main, head), speculate_model=str(tmp_path))


@pytest.mark.parametrize("kind", ["narrow", "on the final state"])
def test_eagle3_can_have_a_width_of_its_own_or_read_one_state(main, tmp_path, kind):
    """The library has neither, so only the replies are checked."""
    if kind == "narrow":
        tensors = save_eagle3(tmp_path, {"hidden_size": 32}, 100, target_hidden_size=64)
        tensors |= {
            "fc.weight": torch.randn(32, 192) / 14,
            "embed_tokens.weight": torch.randn(320, 32),
        }
    else:
        tensors = save_eagle3(tmp_path, {}, 100, eagle_config={"use_aux_hidden_state": False})
        del tensors["fc.weight"]
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    engine = start_on_cpu(main.folder, speculate_model=str(tmp_path), **ALWAYS)
    assert_greedy(main.model, serve(engine, generation([5], 20, SAMPLINGS[1])))
    assert engine.load.draft_count


@pytest.mark.parametrize("layout", ["authors", "speculators"])
def test_eagle_has_no_first_norm_and_no_last(main, tmp_path, layout):
    head = FusingHead(tmp_path / "body", normalizes=False, bias=True, num_hidden_layers=1)
    head.body.layers[0].input_layernorm = head.body.norm = nn.Identity()
    tensors = head.body_tensors() | head.fc.state_dict(prefix="fc.")
    del tensors["norm.weight"], tensors["layers.0.input_layernorm.weight"]
    settings = head.body.config.to_dict()
    if layout == "speculators":
        settings = {"speculators_model_type": "eagle", "transformer_layer_config": settings}
        tensors = {
            name.replace("layers.0", "transformer").replace("fc.", "fusion_fc."): tensor
            for name, tensor in tensors.items()
        }
    (tmp_path / "config.json").write_text(json.dumps(settings))
    add_tensors(tmp_path, tensors)
    assert_drafts(main, partial(head.draft_logits, main.model), speculate_model=str(tmp_path))


@pytest.mark.parametrize("family", ["ministral 3", "mistral 4"])
def test_mistrals_heads_have_two_blocks_in_its_own_layout(main, tmp_path, family):
    settings = OTHER_DECODERS[family] | ({"first_k_dense_replace": 2} if "4" in family else {})
    head = FusingHead(tmp_path / "body", normalizes=False, **settings)
    trained = {"original_max_position_embeddings": 16}
    yarn = trained | {"factor": 32, "beta": 2, "alpha": 1, "apply_scale": "4" in family}
    params = {"moe": None, "yarn": yarn, "llama_4_scaling": trained | {"beta": 0.1}}
    folder = save_as_mistral_does(head.folder, tmp_path / "head", **params)
    tensors = load_file(file := folder / "consolidated.safetensors")
    del tensors["tok_embeddings.weight"], tensors["output.weight"]
    save_file(tensors | {"eagle_linear.weight": head.fc.weight.data}, file)
    assert_drafts(main, partial(head.draft_logits, main.model), speculate_model=str(folder))


@pytest.mark.parametrize(
    "family", ["deepseek v3", "glm-4.5", "glm-4.7-flash, with rope in halves", "qwen3.5 moe"]
)
def test_mtp_drafts_with_the_checkpoints_own_layer(tmp_path, family):
    settings = OTHER_DECODERS[family]
    main = Main(tmp_path, save_tiny_model(tmp_path, **settings, num_nextn_predict_layers=1))
    head = add_mtp(tmp_path, main.model, settings)
    # A recurrent model's drafts stop short of a page's edge, so they need larger pages.
    page = 4 * PAGE if "qwen" in family else PAGE
    assert_drafts(main, partial(head.draft_logits, main.model), page, speculate="mtp")
    assert_greedy(main.model, serve(start_on_cpu(tmp_path), generation([5, 6], 3)))


@pytest.mark.parametrize("family", ["windows", "qwen3.5", "gemma 4 e2b"])
def test_replies_are_equal_under_preemption_with_any_kind_of_cache(tmp_path, family):
    settings = OTHER_DECODERS.get(family, MIXED_WINDOWS | {"sliding_window": 6})
    layer_count = save_tiny_model(tmp_path / "main", **settings).config.num_hidden_layers
    save_eagle3(tmp_path, {}, 100, eagle_aux_hidden_state_layer_ids=[0, 1, layer_count])
    sizes = {"block_size": 8, "num_gpu_blocks_override": 14, "max_num_batched_tokens": 16}
    engine = start_on_cpu(
        tmp_path / "main", speculate_model=str(tmp_path), min_speculative_tokens=1, **sizes
    )

    def requests():
        replies = [generation(random_tokens(9, i), 30, SAMPLINGS[1 + i % 2]) for i in range(5)]
        return [*replies, embedding(random_tokens(20))]

    ours = serve_with_preemption(engine, *requests())
    plain = serve(start_on_cpu(tmp_path / "main"), *requests())
    assert [reply.tokens for reply in ours] == [reply.tokens for reply in plain]
    assert ours[-1].ending.embedding == pytest.approx(plain[-1].ending.embedding, abs=1e-4)
    assert 0 < engine.load.accepted_draft_count < engine.load.draft_count


def test_a_reply_can_fill_the_context(main, tmp_path):
    save_eagle3(tmp_path, {}, 100)
    engine = start_on_cpu(
        main.folder, speculate_model=str(tmp_path), max_model_len=24, max_num_seqs=1, **ALWAYS
    )
    replies = serve(engine, generation([5], 23, SAMPLINGS[1]), embedding(random_tokens(24)))
    assert_greedy(main.model, replies[:1])


def test_a_head_that_does_not_fit_is_refused(main, mistral, tmp_path):
    def refused(saying, folder=main.folder, **changes):
        head = shutil.copytree(tmp_path / "head", tmp_path / "changed", dirs_exist_ok=True)
        with editing_json(head / "config.json") as settings:
            settings |= changes
        assert_refused(folder, f"--speculate-model.*{saying}", speculate_model=str(head))

    tensors = save_eagle3(tmp_path / "head", {}, 100)
    refused("width 128, and this one has 64", hidden_size=128)
    refused("300 tokens and the model has 320", vocab_size=300)
    refused("layers .2, 1, -1., and the model has 2", mistral.folder)
    refused("draft_vocab_size is -1", draft_vocab_size=-1)
    refused("layers .'a'.", eagle_aux_hidden_state_layer_ids=["a"])
    refused("type 'dflash'", speculators_model_type="dflash")
    refused("'gpt2' blocks", model_type="gpt2")
    for saying, offsets in (
        ("leads outside", {"d2t": tensors.pop("d2t") + 300}),
        ("needs d2t", {}),
    ):
        torch.save(tensors | offsets, tmp_path / "head/pytorch_model.bin")
        refused(saying)


def test_mtp_needs_a_model_that_has_such_a_layer(main, tmp_path):
    assert_refused(main.folder, "this LlamaForCausalLM has none", speculate="mtp")
    save_tiny_model(tmp_path, **OTHER_DECODERS["qwen3.5"])
    assert_refused(tmp_path, "--speculate mtp: the checkpoint lacks", speculate="mtp")
    assert_refused(main.folder, "at most 0 drafts", min_speculative_tokens=1)
