"""The model types that are mixtures of experts, shrunk with their experts turned on.

They are told by the names in their configs and of their parameters, and never by asking shardmesh.
"""

import itertools
import re

import transformers

from tests.sweep.models import SIZES, VARIANTS, WORDS, Case, is_small, shrunk, trained_once

# Two for each of four ranks, since with one each a fault in the order of a rank's experts would not show.
EXPERTS = 8
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def _each(size):
    """Some types have a list here, with an item for each layer or each modality."""
    return lambda value: [size] * len(value) if isinstance(value, list | tuple) else size


def _sections(rope):
    """Rotary sections for time, height and width that fill a head of 8."""
    is_plain = rope and rope.get("rope_type") == "default"
    return rope | {"mrope_section": [1, 1, 2], "partial_rotary_factor": 1.0} if is_plain else rope


_FORCED = {
    **dict.fromkeys(_COUNTS, _each(EXPERTS)),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k"), 2),
    **dict.fromkeys(("is_moe", "enable_moe_block"), True),
    **dict.fromkeys(("n_shared_experts", "num_expert_group", "num_dense_layers"), 1),
    **dict.fromkeys(("encoder_sparse_step", "decoder_sparse_step"), lambda step: min(step, 2)),
    **dict.fromkeys(("num_sparse_encoder_layers", "num_sparse_decoder_layers"), 1),
    "moe_intermediate_size": _each(16),
    "mlp_only_layers": lambda layers: layers and [0],
}
_SIZES = SIZES | {
    **dict.fromkeys(("out_hidden_size", "output_dim", "downsample_hidden_size", "moe_hidden_size"), 32),
    **dict.fromkeys(("text_hidden_size", "audio_hidden_size", "adapter_in_dim", "adapter_out_dim"), 32),
    **dict.fromkeys(("shared_experts_intermediate_size", "share_expert_dim", "mlp_only_intermediate_size"), 16),
    "unpadded_vocab_size": WORDS,
}
_INDEXER = {f"indexer_{name}": 2 for name in ("n_heads", "compress_ratio")}
_INDEXER |= {"indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
# Settings that some types leave unset, or whose defaults suit only the full depth or width.
_REPAIRS = (
    {},
    {"mlp_layer_types": ["dense", "sparse"]},
    {"head_dim": 8, "sliding_window": 8, "mrope_section": [2, 1, 1]},
    {"layer_types": ["linear_attention", "full_attention"], "attn_layer_period": 2, "attn_layer_offset": 1},
    {"layer_types": ["conv", "full_attention"]},
    {"num_experts_per_tok": 1},
    {"num_key_value_heads": 2, "head_dim": 24},
    {"qk_rope_head_dim": 0, "linear_head_dim": 8, "linear_num_heads": 4},
    {"clip_qkv": 8.0, "kv_n_heads": 2},
    {"layer_types": ["linear_attention", "full_attention"], **_INDEXER},
    {"rope_parameters": _sections, "partial_rotary_factor": 1.0},
)


def _counts_experts(config):
    settings = vars(config)
    inner = [value for value in settings.values() if isinstance(value, transformers.PreTrainedConfig)]
    return any(name in settings for name in _COUNTS) or any(map(_counts_experts, inner))


def may_have_experts(name):
    try:
        return _counts_experts(transformers.AutoConfig.for_model(name))
    except Exception:
        return False


def _fill_in(config):
    """A part of a config may be read for a setting that only its released files have."""
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig) and "rope_parameters" not in vars(part):
            vars(part).setdefault("rope_theta", 1e4)


def _trains_experts(model):
    """Whether the loss reaches a router or a routed expert: one of a list, or a stack of them."""
    for name, parameter in model.named_parameters():
        is_stack = parameter.ndim == 3 and len(parameter) == EXPERTS and "conv" not in name
        is_named = re.search(r"(?<!shared_)experts\.|router", name)
        if (is_stack or is_named) and parameter.grad is not None:
            return True
    return False


def _forms(heads):
    """Each head and whether it is given text alone, which is the last resort of a type that takes images."""
    yield from ((head, False) for head in heads)
    if "ImageTextToText" in heads:
        yield "ImageTextToText", True


def tiny_mixture(name, heads):
    """The first shrunk form that trains routed experts on one device. None if there is none."""
    config = transformers.AutoConfig.for_model(name)
    for (head, text_only), repair, variant in itertools.product(_forms(heads), _REPAIRS, VARIANTS):
        try:
            case = Case(head, shrunk(config, _SIZES | variant, _FORCED | repair), text_only)
            _fill_in(case.config)
            if is_small(case) and (model := trained_once(case)) is not None and _trains_experts(model):
                return case
        except Exception:
            continue
    return None
