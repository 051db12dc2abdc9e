"""NF4 and FP4."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bnb_ops.functional._destination import deliver, deliver_quantized
from bnb_ops.functional.maps import table
from bnb_ops.functional.quant_state import NESTED_BLOCKSIZE_4BIT, QuantState, state_of

DEFAULT_BLOCKSIZE = 64
_linear = torch.ops.bnb.linear_4bit.default


def quantize_4bit(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: torch.dtype = torch.uint8,
    *,
    scale_search: bool = False,
) -> tuple[Tensor, QuantState]:
    """Packs two codes to a byte. `compress_statistics` quantizes the scales too, to 8 bits.

    `scale_search` gives each block the scale of least squared error, in place of its largest magnitude.
    """
    blocksize = DEFAULT_BLOCKSIZE if blocksize is None else blocksize
    nested_map = table("signed", A.device) if compress_statistics else None
    packed, scales, *nesting = torch.ops.bnb.quantize_4bit.default(A, blocksize, quant_type, nested_map, scale_search)
    if quant_storage != torch.uint8:
        if padding := -len(packed) % quant_storage.itemsize:
            packed = torch.nn.functional.pad(packed.view(-1), (0, padding))
        packed = packed.view(-1).view(quant_storage).view(-1, 1)
    packed, scales = deliver_quantized(packed, scales, out, absmax)
    state = state_of(
        scales,
        nesting,
        nested_map,
        NESTED_BLOCKSIZE_4BIT,
        shape=A.shape,
        code=table(quant_type, A.device),
        blocksize=blocksize,
        quant_type=quant_type,
        dtype=A.dtype,
    )
    return packed, state


def dequantize_4bit(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: str = "fp4",
) -> Tensor:
    """Decodes to the stored shape and dtype, transposed if `A` is. Without a state, `out` gives those."""
    state = quant_state
    if state is None:
        if absmax is None or out is None:
            raise ValueError("dequantize_4bit needs quant_state, or else both absmax and out")
        state = QuantState(absmax, out.shape, None, blocksize or DEFAULT_BLOCKSIZE, quant_type, out.dtype)
    nested = state.nested_arguments(NESTED_BLOCKSIZE_4BIT)
    decoded = torch.ops.bnb.dequantize_4bit.default(
        A, state.absmax, state.shape, state.blocksize, state.quant_type, state.dtype, *nested
    )
    decoded = deliver(decoded, out)
    transposed = A.dim() == 2 and A.shape[0] == 1 < A.shape[1]
    return decoded.t() if transposed and decoded.dim() == 2 else decoded


def stored_state(packed: Tensor, entries: Mapping[str, Any], device: torch.device | str | int) -> QuantState:
    """The state that was saved beside `packed`. The operator checks that they fit each other, and runs no kernel."""
    state = QuantState.from_dict(entries, device)
    if state.shape is None or state.quant_type is None:
        raise ValueError("the quantization state is not a 4-bit one: it has no shape or no quant_type")
    dequantize_4bit(packed.detach().to("meta"), state.moved("meta"))
    return state


def linear_4bit(
    x: Tensor, packed: Tensor, state: QuantState, bias: Tensor | None, compute_dtype: torch.dtype | None
) -> Tensor:
    if len(state.shape) != 2:
        raise ValueError(f"the weight must be a matrix, but its shape is {list(state.shape)}")
    nested = state.nested_arguments(NESTED_BLOCKSIZE_4BIT)
    weight = (packed, state.absmax, *state.shape, state.blocksize, state.quant_type, *nested)
    # Each argument costs the host time, and a dtype most, so those that change nothing are left out.
    if compute_dtype not in (None, x.dtype, torch.float32):
        return _linear(x, *weight, bias, compute_dtype)
    return _linear(x, *weight) if bias is None else _linear(x, *weight, bias)


def grouped_linear_4bit(
    x: Tensor, routes: Tensor, packed: Tensor, state: QuantState, compute_dtype: torch.dtype | None = None
) -> Tensor:
    """`x[t, j] @ W[routes[t, j]].T`, for a stack `W` of experts. `x` may have one row for all of a token's routes."""
    if len(state.shape) != 3:
        raise ValueError(f"the weight must be a stack of matrices, but its shape is {list(state.shape)}")
    nested = state.nested_arguments(NESTED_BLOCKSIZE_4BIT)
    return torch.ops.bnb.grouped_linear_4bit.default(
        x, routes, packed, state.absmax, *state.shape, state.blocksize, state.quant_type, *nested, compute_dtype
    )


def matmul_4bit(
    A: Tensor, B: Tensor, quant_state: QuantState, out: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """`A @ W.T + bias`, where `B` holds W's packed bytes, transposed or not."""
    return deliver(linear_4bit(A, B, quant_state, bias, None), out)


def gemv_4bit(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: QuantState | None = None,
) -> Tensor:
    """`matmul_4bit` under its older name. The two flags have no meaning, as in bitsandbytes."""
    if state is None:
        raise ValueError("gemv_4bit needs the state that quantize_4bit returned")
    return matmul_4bit(A, B, state, out)


def _quantizer(quant_type: str) -> Callable[..., tuple[Tensor, QuantState]]:
    def quantize(
        A: Tensor,
        absmax: Tensor | None = None,
        out: Tensor | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = False,
        quant_storage: torch.dtype = torch.uint8,
        *,
        scale_search: bool = False,
    ) -> tuple[Tensor, QuantState]:
        return quantize_4bit(
            A, absmax, out, blocksize, compress_statistics, quant_type, quant_storage, scale_search=scale_search
        )

    return quantize


quantize_nf4 = _quantizer("nf4")
quantize_fp4 = _quantizer("fp4")
dequantize_nf4 = partial(dequantize_4bit, quant_type="nf4")
dequantize_fp4 = partial(dequantize_4bit, quant_type="fp4")
