"""The small decoders' settings on a GPU."""

from tests.engine.on_triton.rigs import GPT_OSS_SIZES
from tests.tiny_models import DBRX_EXPERTS, OTHER_DECODERS

_PUBLISHED_SIZES = {
    "gemma 4 moe": {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8},
    "gpt-oss": GPT_OSS_SIZES,
    "qwen3.5 moe": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "nemotron 3": {"head_dim": 128, "ssm_state_size": 128, "mamba_head_dim": 64},
}
# In bfloat16 a near tie can change a token's experts, so each token takes them all. By the setting
# that tells a family's mixture:
_ALL_EXPERTS = {
    "n_routed_experts": {"n_routed_experts": 4, "num_experts_per_tok": 4},
    "n_group": {"n_group": 1, "topk_group": 1},
    "shared_expert_intermediate_size": {"num_experts_per_tok": 4},
    "top_k_experts": {"top_k_experts": 4},
    "swiglu_limit": {"num_experts_per_tok": 5},
    "ffn_config": {"ffn_config": DBRX_EXPERTS | {"moe_top_k": 4}},
}


def settings_for(machine, variant):
    settings = dict(OTHER_DECODERS[variant])
    if machine.device == "cuda":
        for name in settings.keys() & _ALL_EXPERTS.keys():
            settings |= _ALL_EXPERTS[name]
        settings |= _PUBLISHED_SIZES.get(variant, {})
    return settings
