"""Small random draft heads in their publishers' layouts, and what they should draft."""

import json
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.tiny_models import randomized, save_tiny_model
from twinpod_engine.speculation.draft_head import HeadDrafter


def save_eagle3(folder, sizes, known=None, **settings):
    """As EAGLE's authors do. It knows `known` ids, the first eight among them, or else all."""
    config = save_tiny_model(folder, "llama", **sizes | {"num_hidden_layers": 1}).config
    width, size = config.hidden_size, config.vocab_size
    saved = load_file(folder / "model.safetensors")
    tensors = {
        name.removeprefix("model.").replace("layers.0", "midlayer"): tensor
        for name, tensor in saved.items()
        if "embed_tokens" not in name
    }
    for name in (f"midlayer.self_attn.{part}_proj.weight" for part in "qkv"):
        tensors[name] = torch.randn(len(tensors[name]), 2 * width) * width**-0.5
    tensors["midlayer.hidden_norm.weight"] = 1 + torch.randn(width) / 5
    tensors["fc.weight"] = torch.randn(width, 3 * width) * (3 * width) ** -0.5
    if known:
        ids = torch.cat((torch.arange(8), 8 + torch.randperm(size - 8)[: known - 8].sort().values))
        tensors["lm_head.weight"] = tensors["lm_head.weight"][:known].clone()
        tensors["d2t"] = ids - torch.arange(known)
        tensors["t2d"] = torch.zeros(size, dtype=torch.bool).index_fill(0, ids, True)
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    settings = config.to_dict() | {"draft_vocab_size": known or size} | settings
    (folder / "config.json").write_text(json.dumps(settings))
    return tensors


class FusingHead(nn.Module):
    """What EAGLE's paper and DeepSeek-V3's describe, around a decoder of transformers."""

    def __init__(self, folder, *, normalizes, bias=False, **settings):
        super().__init__()
        self.folder = folder
        self.body = save_tiny_model(folder, **settings).model
        width, norm = self.body.config.hidden_size, type(self.body.norm)
        self.fc = nn.Linear(2 * width, width, bias)
        self.norms = nn.ModuleList(
            norm(width, self.body.config.rms_norm_eps) if normalizes else nn.Identity()
            for _ in "eh"
        )
        randomized(nn.ModuleList([self.fc, self.norms]))

    def body_tensors(self):
        """Those of its blocks and its last norm, by the names that transformers saved."""
        saved = load_file(self.folder / "model.safetensors")
        names = (name for name in saved if ".layers." in name or name == "model.norm.weight")
        return {name.removeprefix("model."): saved[name] for name in names}

    @torch.no_grad()
    def draft_logits(self, main, tokens, drafts):
        ids = torch.tensor([*tokens, *drafts], device=main.device)
        states = main.model(ids[None, : len(tokens) - 1]).last_hidden_state[0]
        embeddings = main.get_input_embeddings()(ids[1:])
        for _ in drafts:
            halves = self.norms[0](embeddings[: len(states)]), self.norms[1](states)
            own = self.body(inputs_embeds=self.fc(torch.cat(halves, 1))[None], use_cache=False)
            states = torch.cat((states, own.last_hidden_state[0, -1:]))
        return main.lm_head(states[-len(drafts) :])


def add_tensors(folder, tensors, file="model.safetensors"):
    tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    present = load_file(folder / file) if (folder / file).exists() else {}
    save_file(present | tensors, folder / file)


class Proposal(NamedTuple):
    id: int
    tokens: list[int]  # the request's, up to its newest
    drafts: list[int]


@contextmanager
def recording_drafts():
    proposals, draft = [], HeadDrafter.draft

    def record(drafter, plan):
        draft(drafter, plan)
        sequences = drafter._theirs
        for row in plan.drafted:
            end, ids = int(sequences.lengths[row]) + 1, sequences.tokens.cells[row].tolist()
            id = plan.ids[plan.rows.index(row)]
            proposals.append(Proposal(id, ids[:end], ids[end : end + plan.draft_count]))

    with patch.object(HeadDrafter, "draft", record):
        yield proposals


def add_mtp(folder, model, settings):
    """Give a head, whose tensors are added to those of the model in the folder."""
    family = settings["architecture"]
    is_qwen = "qwen" in family
    one = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
    one |= {"num_hidden_layers": 1} | ({"mlp_layer_types": ["sparse"]} if "lite" in family else {})
    head = FusingHead(folder / "body", normalizes=True, **settings | one)
    body, (of_embeddings, of_states) = head.body_tensors(), (norm.weight for norm in head.norms)
    if is_qwen:
        own = {
            "fc": head.fc.weight,
            "pre_fc_norm_embedding": of_embeddings,
            "pre_fc_norm_hidden": of_states,
        }
        tensors = body | {f"{name}.weight": tensor for name, tensor in own.items()}
        add_tensors(folder, {f"mtp.{name}": tensor for name, tensor in tensors.items()})
        return head
    own = {"eh_proj": head.fc.weight, "enorm": of_embeddings, "hnorm": of_states}
    own |= {
        "shared_head.norm": body.pop("norm.weight"),
        "shared_head.head": model.lm_head.weight,
    }
    own |= {"embed_tokens": model.get_input_embeddings().weight}
    tensors = {name.removeprefix("layers.0."): tensor for name, tensor in body.items()}
    tensors |= {f"{name}.weight": tensor for name, tensor in own.items()}
    add_tensors(folder, {f"model.layers.2.{name}": tensor for name, tensor in tensors.items()})
    return head
