"""The kind of torch function mode that the blocks are spared."""

from torch.overrides import TorchFunctionMode


class OuterMode(TorchFunctionMode):
    """A mode that watches only the code around the blocks."""
