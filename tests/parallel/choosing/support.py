"""Searches for layouts, without ranks."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shardmesh.parallel import MixedPrecisionPolicy, device_profile
from shardmesh.parallel.analysis.example import Example
from shardmesh.parallel.choosing.layout import Task
from shardmesh.parallel.choosing.search import Search
from shardmesh.parallel.training.surveying import survey_of

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
SIZES = {"vocab_size": 32000, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}


def large(kind, layers=4):
    sizes = SIZES | {"intermediate_size": 14336, "num_hidden_layers": layers, "use_cache": False}
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))


def ids(rows, tokens):
    return dict.fromkeys(["input_ids", "labels"], torch.zeros(rows, tokens, dtype=torch.long))


def task_of(rows, profile="H100", **options):
    return Task(profile=device_profile(profile), rows=rows, mp_policy=BF16, **options)


@cache
def _survey(kind, tokens, compile):
    return survey_of(large(kind), Example((), ids(2, tokens)), task_of(2, compile=compile))[0]


def search_of(kind, rows, tokens, **options):
    return Search(_survey(kind, tokens, options.get("compile", False)), task_of(rows, **options))
