"""What a model of transformers declares about its own state."""

import re
import sys

from torch import nn

# Buffers that older releases of transformers saved, and that models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def is_transformers(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def declared_ties(model: nn.Module) -> dict[str, str]:
    """For each key that transformers ties to another, and so leaves out of its files, that other key."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {}) if is_transformers(model) else {}


def is_ignorable(model: nn.Module, name: str, side: str) -> bool:
    """Whether the model says that this name may be "missing" from a file, or "unexpected" in one."""
    patterns = [*(getattr(model, f"_keys_to_ignore_on_load_{side}", None) or ()), *_OBSOLETE * (side == "unexpected")]
    return any(re.search(pattern, name) for pattern in patterns)
