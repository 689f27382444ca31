"""Every model type of transformers that has a loss, shrunk by the names of its sizes, with padded batches for it."""

import copy
import inspect
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

HEADS = {
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "ImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
WORDS, SIDE, MOST_WEIGHTS = 131, 32, 6_000_000
_SIZES = {
    WORDS: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size",
    32: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim pooler_hidden_size
        attention_hidden_size lru_width true_hidden_size image_size projection_dim""",
    48: """intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size hidden_dim d_inner
        intermediate_size_mlp dense_intermediate_size shared_intermediate_size dff""",
    16: """moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank
        moe_shared_expert_intermediate_size hidden_size_per_layer_input""",
    8: """head_dim d_kv d_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim linear_key_head_dim
        linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size patch_size
        global_head_dim""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads
        num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim
        linear_num_key_heads linear_num_value_heads num_encoder_attention_heads num_decoder_attention_heads""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth
        num_encoder_layers num_experts_per_tok moe_topk moe_k bos_token_id eos_token_id decoder_start_token_id""",
    1: "n_group topk_group first_k_dense_replace pad_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# What some types need besides, since their sizes depend on each other.
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 1, "mamba_d_ssm": 64, "mamba_expand": 2}
VARIANTS = ({}, {"head_dim": 16}, _MAMBA, {"num_heads": 8, "n_groups": 1}, {"num_hidden_layers": 4})
_NEVER_NONE = ("num_key_value_heads", "pad_token_id", "decoder_start_token_id")
_STAGES = {"depths": 1, "hidden_sizes": 16, "num_heads": 2, "num_attention_heads": 2}


class Case(NamedTuple):
    head: str
    config: transformers.PreTrainedConfig
    text_only: bool = False


def model_types():
    """By name, the heads that each has."""
    found = {}
    for head, names in HEADS.items():
        for name in names:
            found.setdefault(name, []).append(head)
    return dict(sorted(found.items()))


def shrunk(config, sizes, forced=None):
    """`sizes` replace whole numbers. `forced` replace whatever the setting was, even None."""
    options = {}
    for name, value in config.to_dict().items():
        # Reading a setting that differs by layer raises, which leaves its type out unless something is forced.
        inner = vars(config).get(name) if forced else getattr(config, name, None)
        if isinstance(inner, transformers.PreTrainedConfig):
            options[name] = shrunk(inner, sizes, forced)
        elif forced and name in forced:
            options[name] = forced[name](value) if callable(forced[name]) else forced[name]
        elif name in sizes and (type(value) is int or (value is None and name in _NEVER_NONE)):
            options[name] = sizes[name]
        elif name in _STAGES and isinstance(value, list | tuple):
            options[name] = [_STAGES[name] * (2**at if name == "hidden_sizes" else 1) for at in range(len(value))]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter", "noise")):
            options[name] = 0.0
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int and value >= WORDS:
            options[name] = WORDS - 1
    return type(config)(**options)


def build(case):
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{case.head}").from_config(
        copy.deepcopy(case.config), dtype=torch.float32
    )
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model.train()


def batch(case, model, rows, length, seed):
    """Rows end at different lengths, and have different numbers of targets."""
    generator = torch.Generator().manual_seed(seed)
    with torch.device("cpu"):
        if case.head == "ImageClassification":
            pixels = torch.randn(rows, getattr(case.config, "num_channels", 3), SIDE, SIDE, generator=generator)
            return {"pixel_values": pixels, "labels": torch.arange(rows) % 2}
        tokens = torch.randint(3, WORDS - 1, (rows, length), generator=generator)
        mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 4
        labels = tokens.masked_fill(~mask | (torch.arange(length) < 2 * torch.arange(rows)[:, None] % 5), -100)
        made = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
        if case.head == "Seq2SeqLM":
            made["decoder_input_ids"] = tokens.flip(1)
        if case.head == "ImageTextToText" and not case.text_only:
            made["pixel_values"] = torch.randn(rows, 3, SIDE, SIDE, generator=generator)
            made |= _with_image_tokens(case, model, made)
    return made


def _with_image_tokens(case, model, made):
    with torch.no_grad():
        features = model.get_image_features(made["pixel_values"][:1].to(model.device)).pooler_output[0]
    count, rows = features.numel() // features.shape[-1], len(made["input_ids"])
    fills = {"input_ids": case.config.image_token_id, "attention_mask": 1, "labels": -100}
    joined = {name: torch.cat([torch.full((rows, count), fill), made[name]], 1) for name, fill in fills.items()}
    if "token_type_ids" in inspect.signature(model.forward).parameters:
        joined["token_type_ids"] = (joined["input_ids"] == fills["input_ids"]).long()
    return joined


def is_small(case):
    with torch.device("meta"):
        return sum(x.numel() for x in build(case).parameters()) <= MOST_WEIGHTS


def trained_once(case):
    """The model with its gradients, if one device gives it a finite loss, and the same one twice."""
    model = build(case)
    first, second = (model(**batch(case, model, 4, 12, 0)).loss for _ in range(2))
    first.backward()
    return model if first.isfinite() and first.equal(second) else None


def tiny_case(name, heads):
    """The first shrunk form that trains on one device. None if there is none."""
    for head in heads:
        for variant in VARIANTS:
            try:
                case = Case(head, shrunk(transformers.AutoConfig.for_model(name), SIZES | variant))
                if not is_small(case):
                    break
                if trained_once(case) is not None:
                    return case
            except Exception:
                continue
    return None
