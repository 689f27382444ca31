"""The dtypes that a checkpoint can hold, by their names in the index and in safetensors."""

import torch

#: The codes of format version 1.
STORED_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
# Safetensors has no such dtype (None), or only its recent readers know the code, so the elements are stored as bytes.
_STORED_AS_BYTES = {
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: None,
    torch.complex32: None,
    torch.complex64: "C64",
    torch.complex128: None,
}

NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in (*STORED_CODES, *_STORED_AS_BYTES)}
DTYPES = {name: dtype for dtype, name in NAMES.items()}
#: The codes for files that are exchanged with other programs.
CODES = STORED_CODES | {dtype: code for dtype, code in _STORED_AS_BYTES.items() if code}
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
