"""Tiny models of transformers' families, unmodified, with an example batch for each."""

import torch
import transformers

VOCABULARY = 101
SIZES = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 6}
TEXT = SIZES | {"vocab_size": VOCABULARY, "max_position_embeddings": 32}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | TOKENS | {"num_key_value_heads": 3, "head_dim": 8}
EVEN = {"num_attention_heads": 8, "num_key_value_heads": 4}
GPT = TOKENS | {"n_embd": 48, "n_head": 6, "n_layer": 2, "n_positions": 32, "vocab_size": VOCABULARY}
T5 = {"d_model": 48, "d_kv": 8, "d_ff": 100, "num_heads": 6, "num_layers": 2, "vocab_size": VOCABULARY}
IMAGES = {"image_size": 8, "patch_size": 4}

# Name: the kind of head, the model type and its configuration.
FAMILIES = {
    "llama": ("CausalLM", "llama", GROUPED),
    "gpt2": ("CausalLM", "gpt2", GPT),
    "bert": ("MaskedLM", "bert", TEXT),
    "t5": ("Seq2SeqLM", "t5", T5 | {"decoder_start_token_id": 0}),
    "vit": ("ImageClassification", "vit", SIZES | IMAGES),
    "llama-even": ("CausalLM", "llama", GROUPED | EVEN | {"tie_word_embeddings": True}),
    "llama-one-kv": ("CausalLM", "llama", GROUPED | EVEN | {"num_key_value_heads": 1}),
    "qwen3": ("CausalLM", "qwen3", GROUPED | EVEN),
    "phi3": ("CausalLM", "phi3", GROUPED),
    "olmo2": ("CausalLM", "olmo2", GROUPED),
    "opt": ("CausalLM", "opt", TEXT | TOKENS | {"ffn_dim": 100, "word_embed_proj_dim": 48}),
    "gpt_neox": ("CausalLM", "gpt_neox", TEXT | TOKENS),
    "bloom": ("CausalLM", "bloom", TOKENS | {"hidden_size": 48, "n_head": 6, "n_layer": 2, "vocab_size": VOCABULARY}),
}

NAMED = ["llama", "gpt2", "bert", "t5", "vit"]


def build(head, model_type, options, dropout=False):
    config = transformers.AutoConfig.for_model(model_type, **options)
    for name, value in config.to_dict().items():
        if not dropout and isinstance(value, float) and any(word in name for word in ("dropout", "pdrop", "drop_")):
            setattr(config, name, 0.0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def batch(head, size=2, length=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if head == "ImageClassification":
        pixels = torch.randn(size, 3, 8, 8, generator=generator, device="cpu")
        example = {"pixel_values": pixels, "labels": torch.arange(size, device="cpu") % 2}
    else:
        tokens = torch.randint(3, VOCABULARY, (size, length), generator=generator, device="cpu")
        example = {"input_ids": tokens, "labels": tokens}
    return {name: x.to(torch.get_default_device()) for name, x in example.items()}


# Importing a family takes seconds, so it is done once, before the ranks are forked.
for name in NAMED:
    with torch.device("meta"):
        build(*FAMILIES[name])
