"""Masks of every kind, attention as its formula, and tiny models of transformers."""

import torch
import transformers

from shardmesh.parallel import forward_backward
from tests.parallel.training.support import assert_same_gradients, pair

WORDS = 67
SIZES = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def mask_functions(rng, rows, queries, keys):
    """By name, functions of the row, the head, the query and the key."""
    length = max(queries, keys)

    def table(draw):
        return torch.tensor([[draw(at) for at in range(length)] for _ in range(rows)])

    window, prefix = rng.randint(1, length), rng.randint(1, length)
    documents = table(lambda at: rng.random() < 6 / length).cumsum(1)
    places = torch.arange(length) - torch.searchsorted(documents, documents)
    first, last = (torch.tensor([rng.randint(0, keys // 2) for _ in range(rows)]) for _ in range(2))
    padded = (torch.arange(length) >= first[:, None]) & (torch.arange(length) < keys - last[:, None])
    holes = table(lambda at: rng.random() < 0.7)
    return {
        "causal": lambda b, h, q, k: k <= q,
        "from the end": lambda b, h, q, k: k <= q + (keys - queries),
        "window": lambda b, h, q, k: (k <= q) & (q - k < window),
        "both ways": lambda b, h, q, k: (q - k).abs() <= window,
        "ahead": lambda b, h, q, k: k > q - window,
        "chunks": lambda b, h, q, k: (k // window == q // window) & (k <= q),
        "prefix": lambda b, h, q, k: (k <= q) | (k < prefix),
        "packed": lambda b, h, q, k: (documents[b, q] == documents[b, k]) & (q >= k),
        "packed alike": lambda b, h, q, k: (documents[0, q] == documents[0, k]) & ~(k > q),
        "packed both ways": lambda b, h, q, k: documents[b, q] == documents[b, k],
        "packed window": lambda b, h, q, k: (
            (places[b, k] <= places[b, q])
            & (places[b, k] > places[b, q] - window)
            & (documents[b, q] == documents[b, k])
        ),
        "padded": lambda b, h, q, k: (k <= q) & padded[b, k],
        "padded both ways": lambda b, h, q, k: padded[b, q] & padded[b, k],
        "holes": lambda b, h, q, k: (k <= q) & holes[b, k],
        "first keys and window": lambda b, h, q, k: (k <= q) & ((k < 2) | (q - k < window)),
        "dilated": lambda b, h, q, k: (q - k) % 3 == 0,
        "window by head": lambda b, h, q, k: (k <= q) & (k >= q - 2 * h),
        "additive": lambda b, h, q, k: torch.where((k <= q) & padded[b, k], 0.0, torch.finfo(torch.bfloat16).min),
        "distance bias": lambda b, h, q, k: ((k - q) * 0.5 ** (h + 1)).masked_fill(k > q, -torch.inf),
    }


def dense_mask(function, shape):
    return function(*(torch.arange(size).view(*[1] * dim, -1, *[1] * (3 - dim)) for dim, size in enumerate(shape)))


def formula(query, key, value, mask=None, scale=None, softcap=None, sinks=None):
    """A query that sees no key gives zeros."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.transpose(2, 3) * (scale or query.shape[3] ** -0.5)
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    is_blind = (scores == -torch.inf).all(3, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(3).masked_fill(is_blind, 0)[..., : key.shape[2]] @ value


def causal(kind, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"use_cache": False} | sizes)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def tokens(rows=1, length=22, form=None, seed=0):
    ids = torch.randint(3, WORDS, (rows, length), generator=torch.Generator().manual_seed(seed), device="cpu")
    ids, places = ids.to(torch.get_default_device()), torch.arange(length)
    batch = {"input_ids": ids, "labels": ids.clone()}
    if form == "packed":
        starts = torch.stack([(places + row) % 9 == 0 for row in range(rows)])
        batch["position_ids"] = places - (places * starts).cummax(1).values
    elif form is not None:
        mask = places < length - 3 - 2 * torch.arange(rows)[:, None]
        batch["attention_mask"] = (mask.flip(1) if form == "left" else mask).long()
        batch["labels"].masked_fill_(batch["attention_mask"] == 0, -100)
    return batch


def trained(mesh, reference, *batches, **options):
    """A parallelized copy, after it has given one device's loss and gradients for each batch."""
    model, _ = pair(mesh, reference, batches[0], **options)
    for batch in batches:
        model.zero_grad(), reference.zero_grad()
        wanted = reference(**batch)
        (wanted := getattr(wanted, "loss", wanted)).backward()
        torch.testing.assert_close(forward_backward(model, batch), wanted.detach(), rtol=1e-4, atol=1e-5)
        assert_same_gradients(model, reference)
    return model
