"""GGUF's quantised types: which of them can be read, and how their bytes become values.

`Checkpoint` gives such a tensor as bytes, and lists its type and true shape in `ggml`. diffusers does the arithmetic,
on the device that holds the bytes, and is imported at the first call of `dequantize`.
"""

from torch import Tensor

from .errors import InputError

KINDS = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS")


def check_kind(kind: str) -> None:
    """Raises InputError for a type that `dequantize` cannot read."""
    if kind not in KINDS:
        raise InputError(f"The GGUF type {kind} is unknown. Use a Q2_K to Q8_0 or IQ4 file.")


def dequantize(data: Tensor, kind: str, shape: tuple[int, ...]) -> Tensor:
    """The fp16 values that the uint8 `data` stands for."""
    import gguf
    from diffusers.quantizers.gguf.utils import dequantize_functions

    ggml = gguf.GGMLQuantizationType[kind]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[ggml]
    return dequantize_functions[ggml](data.reshape(-1, block_bytes), block_values, block_bytes).reshape(shape)
