"""Quantization as plain functions. They keep state and names; `torch.ops.bnb` does the arithmetic."""

from bnb_ops.functional.blockwise import dequantize_blockwise, quantize_blockwise
from bnb_ops.functional.four_bit import (
    dequantize_4bit,
    dequantize_fp4,
    dequantize_nf4,
    gemv_4bit,
    quantize_4bit,
    quantize_fp4,
    quantize_nf4,
)
from bnb_ops.functional.maps import create_dynamic_map, get_4bit_type
from bnb_ops.functional.quant_state import QuantState

__all__ = [
    "QuantState",
    "create_dynamic_map",
    "dequantize_4bit",
    "dequantize_blockwise",
    "dequantize_fp4",
    "dequantize_nf4",
    "gemv_4bit",
    "get_4bit_type",
    "quantize_4bit",
    "quantize_blockwise",
    "quantize_fp4",
    "quantize_nf4",
]
