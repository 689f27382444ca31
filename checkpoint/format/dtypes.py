"""The dtypes that a checkpoint can hold, by their names in the index and in safetensors."""

import torch

# None: safetensors has no such dtype, or only its recent readers know it, so the elements are stored as bytes.
_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": None,
    "float8_e5m2fnuz": None,
    "float8_e8m0fnu": None,
    "float4_e2m1fn_x2": None,
    "complex32": None,
    "complex64": None,
    "complex128": None,
}
_RECENT_CODES = {
    "complex64": "C64",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _CODES}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
#: The codes of format version 1.
STORED_CODES = {DTYPES[name]: code for name, code in _CODES.items() if code}
#: The codes for files that are exchanged with other programs.
CODES = STORED_CODES | {DTYPES[name]: code for name, code in _RECENT_CODES.items()}
BY_CODE = {code: dtype for dtype, code in CODES.items()}

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a dtype that every copy kernel knows, and that no copy can round or quieten."""
    return tensor.view(_INTEGERS.get(tensor.dtype.itemsize, tensor.dtype))


def convertible(saved: torch.dtype, wanted: torch.dtype) -> bool:
    """Floating point converts as in `load_state_dict`; anything else only where no value can change."""
    if saved == wanted or (saved.is_complex and wanted.is_complex):
        return True
    if saved.is_floating_point or wanted.is_floating_point or saved.is_complex or wanted.is_complex:
        return saved.is_floating_point and wanted.is_floating_point
    if torch.bool in (saved, wanted):
        return saved == torch.bool
    return torch.iinfo(wanted).min <= torch.iinfo(saved).min and torch.iinfo(saved).max <= torch.iinfo(wanted).max
