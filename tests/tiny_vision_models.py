"""A small random checkpoint of each family that sees, beside transformers' reading of it."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn

from tests.tiny_models import HYBRIDS, OTHER_DECODERS, SIZES, randomized

QWENS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
FAMILIES = [
    "pixtral",
    "mistral3",
    *QWENS,
    "llava",
    "next_llama",
    "next_mistral",
    "idefics3",
    "yi_vl",
    "gemma3",
    "gemma4",
    "gemma4_e2b",
]
_SPECIALS = ["<s>", "</s>", "<image>", "[IMG]", "[IMG_BREAK]", "[IMG_END]", "<|image_pad|>"]
_SPECIALS += ["<|vision_start|>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_GEMMA_3 = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_GEMMA_4 = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_CLIP = {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14, **_TOWER}
_CLIP_SIZES = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
_CANVASES = [[28, 56], [56, 28], [56, 56], [84, 28], [28, 84]]
_KINDS_OF_TOKENS = {
    **dict.fromkeys(QWENS, "mm_token_type_ids"),
    "gemma3": "token_type_ids",
    "gemma4": "mm_token_type_ids",
}
# As LLaVA's does, it takes content only as a list of parts.
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>{% else %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endif %}"
    "{% endfor %}</s>{% endfor %}"
)


@dataclass(frozen=True)
class VisionCheckpoint:
    folder: Path
    placeholder: str
    process: object  # from a text and Pillow's images, to the model's inputs
    model: nn.Module

    @torch.no_grad()
    def logprobs(self, text, images, reply=()):
        """Give the ids with the reply, and [ids, vocabulary]."""
        inputs = dict(self.process(text, images))
        inputs.pop("attention_mask", None)
        ids = torch.cat((inputs["input_ids"], torch.tensor([reply], dtype=torch.long)), 1)
        if name := _KINDS_OF_TOKENS.get(self.model.config.model_type):
            kinds = (inputs["input_ids"] == self.model.config.image_token_id).int()
            inputs[name] = nn.functional.pad(inputs.get(name, kinds), (0, len(reply)))
        like = next(self.model.parameters())
        inputs = {
            name: value.to(like) if value.is_floating_point() else value.to(like.device)
            for name, value in (inputs | {"input_ids": ids}).items()
        }
        return ids[0].tolist(), self.model(**inputs).logits[0].float().log_softmax(1).cpu()


def save_vision_model(folder, family, **sizes):
    torch.manual_seed(0)
    text = SIZES | {"num_key_value_heads": 2} | sizes
    tokenizer = _byte_tokenizer(family)
    build = {"pixtral": _pixtral, "mistral3": _pixtral, "yi_vl": _yi_vl} | dict.fromkeys(
        QWENS, _qwen
    )
    build |= {"idefics3": _idefics3, "gemma3": _gemma3, "gemma4": _gemma4, "gemma4_e2b": _gemma4}
    placeholder, process, model = build.get(family, _llava)(folder, family, text, tokenizer)
    if family != "yi_vl":
        randomized(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("PLACEHOLDER", placeholder))
    return VisionCheckpoint(folder, placeholder, process, model)


def _byte_tokenizer(family):
    """Gemma's has a token for each run of line breaks, and Qwen's one that a timestamp can join."""
    named = {"gemma3": _GEMMA_3, "gemma4": _GEMMA_4}.get(family.partition("_")[0], {})
    symbols = ["<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIALS)
    if family in QWENS:
        backend.add_special_tokens(["<|video_pad|>", "<|vision_end|>"])
        backend.add_tokens([":<"])
    backend.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"] if named else [])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", extra_special_tokens=named
    )


def _with(processor, folder):
    processor.image_processor.save_pretrained(folder)
    return lambda text, images: processor(text=text, images=[images], return_tensors="pt")


def _pixtral(folder, family, text, tokenizer):
    merges = family == "mistral3"
    settings = {
        "text_config": {"model_type": "mistral", "sliding_window": None, **text},
        "vision_config": {"model_type": "pixtral", "image_size": 96, "head_dim": 16, **_TOWER},
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
        "vision_feature_layer": -1,
    }
    settings["vision_config"] |= {"patch_size": 16, "hidden_act": "silu"}
    if merges:
        config = hf.Mistral3Config(**settings, tie_word_embeddings=False)
    else:
        config = hf.LlavaConfig(**settings, vision_feature_select_strategy="full")
    pictures = hf.PixtralImageProcessorPil(size={"longest_edge": 96})
    pictures.save_pretrained(folder)

    def process(text, images):
        """Its processor needs torchvision, so the placeholders are laid out here."""
        cell = 32 if merges else 16
        inputs = dict(pictures(images, patch_size=cell, return_tensors="pt"))
        for rows, columns in (inputs["image_sizes"] // cell).tolist():
            text = text.replace(
                "[IMG]", "[IMG_BREAK]".join(["\0" * columns] * rows) + "[IMG_END]", 1
            )
        return inputs | dict(tokenizer(text.replace("\0", "[IMG]"), return_tensors="pt"))

    return "[IMG]", process, hf.AutoModelForImageTextToText.from_config(config)


def _llava(folder, family, text, tokenizer):
    settings = {
        "text_config": {"model_type": "mistral" if "mistral" in family else "llama", **text},
        "vision_config": dict(_CLIP),
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
    }
    counting = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    if family == "llava":
        config, pictures = hf.LlavaConfig(**settings), hf.LlavaImageProcessorPil(**_CLIP_SIZES)
        processor = hf.LlavaProcessor(pictures, tokenizer, patch_size=14, **counting)
    else:
        config = hf.LlavaNextConfig(**settings, image_grid_pinpoints=_CANVASES)
        pictures = hf.LlavaNextImageProcessorPil(**_CLIP_SIZES, image_grid_pinpoints=_CANVASES)
        processor = hf.LlavaNextProcessor(pictures, tokenizer, patch_size=14, **counting)
    return "<image>", _with(processor, folder), hf.AutoModelForImageTextToText.from_config(config)


def _idefics3(folder, family, text, tokenizer):
    config = hf.Idefics3Config(
        text_config={"model_type": "llama", **text},
        vision_config={"image_size": 32, "patch_size": 7, **_TOWER},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = hf.Idefics3Processor(hf.Idefics3ImageProcessorPil(**sizes), tokenizer, 4)
    return "<image>", _with(processor, folder), hf.AutoModelForImageTextToText.from_config(config)


def _qwen_config(family, text, tokenizer):
    head_size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    text |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    tower = {"depth": 3, "num_heads": 2, "hidden_size": 32, "intermediate_size": 48}
    tower["out_hidden_size"] = text["hidden_size"]
    if family.startswith("qwen2"):
        text.pop("head_dim", None)
        pairs = text["hidden_size"] // text["num_attention_heads"] // 2
        sections = [pairs // 4, 3 * pairs // 8, 3 * pairs // 8]
        text["rope_scaling"] = {"type": "mrope", "mrope_section": sections}
    elif family.startswith("qwen3_5"):
        given = {
            name: size for name, size in text.items() if name.endswith(("head_dim", "per_tok"))
        }
        text |= copy.deepcopy(HYBRIDS["qwen3.5 moe" if "moe" in family else "qwen3.5"]) | given
        del text["architecture"]
        rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
        text["rope_parameters"] = rope | {"rope_theta": 100.0, "partial_rotary_factor": 0.25}
        tower["num_position_embeddings"] = 25
    else:
        sections = [head_size // 4, head_size // 8, head_size // 8]
        rope = {"rope_type": "default", "mrope_section": sections, "mrope_interleaved": True}
        text |= {"head_dim": head_size, "rope_parameters": rope | {"rope_theta": 100.0}}
        text["num_hidden_layers"] = 3
        tower |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
    if family == "qwen2_vl":
        tower = {"depth": 2, "embed_dim": 32, "num_heads": 2, "hidden_size": text["hidden_size"]}
    elif family == "qwen2_5_vl":
        tower |= {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    elif family == "qwen3_vl_moe":
        inner = 3 * text["hidden_size"] // 4
        text = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": inner} | text
    return hf.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=tower,
        image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
        video_token_id=tokenizer.convert_tokens_to_ids("<|video_pad|>"),
        tie_word_embeddings=False,
    )


def _qwen(folder, family, text, tokenizer):
    """Its processor needs torchvision for video, so the placeholders are repeated here."""
    config = _qwen_config(family, text, tokenizer)
    patch = config.vision_config.patch_size
    pictures = hf.Qwen2VLImageProcessorPil(patch_size=patch, max_pixels=(2 * patch) ** 2 * 12)
    pictures.save_pretrained(folder)

    def process(text, images):
        inputs = dict(pictures(images, return_tensors="pt"))
        for count in inputs["image_grid_thw"].prod(1) // 4:
            text = text.replace("<|image_pad|>", "\0" * count, 1)
        return inputs | dict(tokenizer(text.replace("\0", "<|image_pad|>"), return_tensors="pt"))

    model = hf.AutoModelForImageTextToText.from_config(config)
    return "<|vision_start|><|image_pad|>", process, model


def _gemma_text(variant, text):
    settings = copy.deepcopy(OTHER_DECODERS[variant])
    settings["model_type"] = settings.pop("architecture")
    depth = settings.get("num_hidden_layers", text["num_hidden_layers"])
    return settings | text | {"num_hidden_layers": depth}


def _gemma3(folder, family, text, tokenizer):
    config = hf.Gemma3Config(
        text_config=_gemma_text("gemma 3", text),
        vision_config={"image_size": 56, "patch_size": 7, "vision_use_head": False, **_TOWER},
        mm_tokens_per_image=16,
        image_token_index=tokenizer.image_token_id,
    )
    pictures = hf.Gemma3ImageProcessorPil(size={"height": 56, "width": 56})
    processor = hf.Gemma3Processor(pictures, tokenizer, image_seq_length=16)
    model = hf.AutoModelForImageTextToText.from_config(config)
    return tokenizer.boi_token, _with(processor, folder), model


def _gemma4(folder, family, text, tokenizer):
    """Its processor needs torchvision for video, so the placeholders are repeated here."""
    is_large = family == "gemma4"
    text = _gemma_text("gemma 4 moe" if is_large else "gemma 4 e2b", text)
    text["vocab_size_per_layer_input"] = text["vocab_size"]
    tower = {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 4, **_TOWER}
    tower |= {"standardize": is_large, "use_clipped_linears": not is_large}
    config = hf.Gemma4Config(
        text_config=text | {"use_bidirectional_attention": "vision" if is_large else None},
        vision_config=tower | {"position_embedding_size": 210},
        image_token_id=tokenizer.image_token_id,
    )
    pictures = hf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    pictures.save_pretrained(folder)

    def process(text, images):
        inputs = dict(pictures(images, return_tensors="pt"))
        for count in inputs.pop("num_soft_tokens_per_image"):
            text = text.replace("<|image|>", "<|image>" + "\0" * count + "<image|>", 1)
        return inputs | dict(tokenizer(text.replace("\0", "<|image|>"), return_tensors="pt"))

    model = hf.AutoModelForImageTextToText.from_config(config)
    for name, bound in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            bound.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
    return "<|image|>", process, model


class _YiVL(nn.Module):
    """transformers' CLIP and Llama, joined as 01.AI's code joins them."""

    def __init__(self, text):
        super().__init__()
        self.language = hf.LlamaForCausalLM(hf.LlamaConfig(**text))
        self.config, width = self.language.config, text["hidden_size"]
        self.clip = hf.CLIPVisionModel(hf.CLIPVisionConfig(**_CLIP))
        self.mm_projector = nn.Sequential(
            *(nn.Linear(32, width), nn.LayerNorm(width), nn.GELU()),
            *(nn.Linear(width, width), nn.LayerNorm(width)),
        )

    def forward(self, input_ids, pixel_values):
        states = self.clip(pixel_values, output_hidden_states=True).hidden_states[-2][:, 1:]
        embeddings = self.language.get_input_embeddings()(input_ids)
        features = self.mm_projector(states).flatten(0, 1)
        embeddings[0, (input_ids[0] == 0).nonzero()[: len(features), 0]] = features
        return self.language(inputs_embeds=embeddings)


def _yi_vl(folder, family, text, tokenizer):
    model = randomized(_YiVL(text))
    clip = {n.removeprefix("vision_model."): t for n, t in model.clip.state_dict().items()}
    tensors = {f"model.vision_tower.vision_tower.vision_model.{n}": t for n, t in clip.items()}
    tensors |= model.mm_projector.state_dict(prefix="model.mm_projector.")
    save_file(tensors | model.language.state_dict(), folder / "model.safetensors")
    settings = {
        "architectures": ["LlavaLlamaForCausalLM"],
        "model_type": "llava",
        "mm_vision_tower": "./vit/clip-vit",
        "mm_projector_type": "mlp2x_gelu_Norm",
        "mm_vision_select_layer": -2,
        "image_aspect_ratio": "pad",
    }
    (folder / "config.json").write_text(json.dumps(text | settings))
    (tower := folder / "vit/clip-vit").mkdir(parents=True)
    (tower / "config.json").write_text(json.dumps({"model_type": "clip", "vision_config": _CLIP}))
    (tower / "preprocessor_config.json").write_text('{"size": 28, "crop_size": 28, "resample": 3}')
    pictures = hf.LlavaImageProcessorPil(**_CLIP_SIZES, do_pad=True)

    def process(text, images):
        first, *rest = (tokenizer.encode(run) for run in text.split("<image_placeholder>"))
        ids = first + [id for run in rest for id in [0] * 4 + run]
        return {"input_ids": torch.tensor([ids]), **pictures(images, return_tensors="pt")}

    return "<image_placeholder>", process, model
