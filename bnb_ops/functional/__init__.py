"""Quantization as plain functions. They keep state and names; `torch.ops.bnb` does the arithmetic."""

from bnb_ops.functional.blockwise import dequantize_blockwise, quantize_blockwise
from bnb_ops.functional.four_bit import (
    dequantize_4bit,
    dequantize_fp4,
    dequantize_nf4,
    gemv_4bit,
    grouped_linear_4bit,
    quantize_4bit,
    quantize_fp4,
    quantize_nf4,
)
from bnb_ops.functional.int8 import (
    int8_double_quant,
    int8_linear_matmul,
    int8_mm_dequant,
    int8_vectorwise_dequant,
    int8_vectorwise_quant,
)
from bnb_ops.functional.maps import (
    create_dynamic_map,
    create_fp8_map,
    create_linear_map,
    create_normal_map,
    get_4bit_type,
)
from bnb_ops.functional.optimizers import (
    GlobalPageManager,
    get_paged,
    optimizer_update_8bit_blockwise,
    optimizer_update_32bit,
    prefetch_tensor,
)
from bnb_ops.functional.quant_state import QuantState
from bnb_ops.functional.slices import narrow_4bit
