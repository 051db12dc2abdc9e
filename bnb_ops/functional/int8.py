"""LLM.int8: codes scaled by row, with the input's outlier columns kept in floating point."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bnb_ops.functional._destination import deliver

_linear = torch.ops.bnb.linear_int8.default


@dataclass
class MatmulLtState:
    """The settings of `matmul`, and the scales of an int8 weight."""

    CB: Tensor | None = None
    SCB: Tensor | None = None
    threshold: float = 0.0
    has_fp16_weights: bool = True
    # Programs written for bitsandbytes read and set these. Nothing here does.
    idx: Tensor | None = None
    is_training: bool = True
    use_pool: bool = False

    def reset_grads(self) -> None:
        self.CB = self.SCB = None


def linear_int8(x: Tensor, weight: Tensor, absmax: Tensor | None, threshold: float, bias: Tensor | None) -> Tensor:
    """A float weight is quantized for this call alone, and gets a gradient."""
    if weight.is_floating_point():
        codes, absmax, _ = torch.ops.bnb.quantize_int8.default(weight)
        return _linear(x, codes, absmax, threshold, bias, weight)
    if absmax is None:
        raise ValueError("an int8 weight needs its scales, SCB")
    return _linear(x, weight, absmax, threshold) if bias is None else _linear(x, weight, absmax, threshold, bias)


def matmul(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    state: MatmulLtState | None = None,
    threshold: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """`A @ B.T + bias`. `B` is a float weight, or int8 codes whose scales are `state.SCB`."""
    state = state or MatmulLtState()
    weight = B if state.has_fp16_weights or state.CB is None else state.CB
    absmax = getattr(B, "SCB", None) if state.SCB is None else state.SCB
    return deliver(linear_int8(A, weight, absmax, threshold or state.threshold, bias), out)


def int8_vectorwise_quant(A: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, each row's absmax, and with a threshold the outlier columns. Listing those waits for the device."""
    codes, absmax, outliers = torch.ops.bnb.quantize_int8.default(A, threshold)
    return codes, absmax.flatten(), outliers.nonzero().flatten() if threshold > 0 else None


def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    return torch.ops.bnb.dequantize_int8.default(A, stats.float(), torch.float32)


def int8_double_quant(
    A: Tensor,
    col_stats: None = None,
    row_stats: None = None,
    out_col: None = None,
    out_row: None = None,
    threshold: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Codes scaled by row and by column, the absmax of each, and the outlier columns."""
    if any(buffer is not None for buffer in (col_stats, row_stats, out_col, out_row)):
        raise ValueError("col_stats, row_stats, out_col and out_row must be None")
    # The columns come first, since listing the outliers waits for the device.
    column_codes, column_absmax = torch.ops.bnb.quantize_int8_columns.default(A, threshold)
    row_codes, row_absmax, outliers = int8_vectorwise_quant(A, threshold)
    return row_codes, column_codes, row_absmax, column_absmax, outliers


def int8_linear_matmul(A: Tensor, B: Tensor, out: Tensor | None = None, dtype: torch.dtype = torch.int32) -> Tensor:
    """The exact `A @ B.T` of two int8 tensors."""
    if dtype != torch.int32:
        raise ValueError(f"the result is int32, so dtype cannot be {dtype}")
    return deliver(torch.ops.bnb.matmul_int8.default(A, B), out)


def int8_mm_dequant(
    A: Tensor, row_stats: Tensor, col_stats: Tensor, out: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Scales the result of `int8_linear_matmul`, to float16."""
    scales = row_stats.float(), col_stats.float()
    return deliver(torch.ops.bnb.dequantize_sums.default(A, *scales, torch.float16, bias), out)
