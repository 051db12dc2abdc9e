"""Parts of a 4-bit matrix, cut out without quantizing again."""

import math

import torch
from torch import Tensor

from bnb_ops.functional.blockwise import dequantize_blockwise
from bnb_ops.functional.quant_state import QuantState

SMALLEST_BLOCKSIZE = 32


def narrow_4bit(packed: Tensor, state: QuantState, dim: int, start: int, length: int) -> tuple[Tensor, QuantState]:
    """A copy that decodes to exactly `W.narrow(dim, start, length)`, with plain scales and perhaps smaller blocks."""
    if len(state.shape) != 2 or not 0 <= start < start + length <= state.shape[dim]:
        raise ValueError(f"{length} from {start} along dimension {dim} is no part of a matrix {list(state.shape)}")
    n, k = state.shape
    cuts = (start, length) if dim % 2 else ()
    blocksize = math.gcd(state.blocksize, k, *cuts)
    if blocksize < SMALLEST_BLOCKSIZE:
        raise ValueError(
            f"columns {[*cuts, k]} must be multiples of {SMALLEST_BLOCKSIZE} to cut a weight with blocks of "
            f"{state.blocksize} exactly"
        )
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    scales = scales.flatten().repeat_interleave(state.blocksize // blocksize)[: n * k // blocksize]

    def cut(flat: Tensor, columns_each: int) -> Tensor:
        unit = columns_each if dim % 2 else 1
        part = flat.view(n, -1).narrow(dim, start // unit, length // unit)
        return part.clone(memory_format=torch.contiguous_format).view(-1)

    shape = torch.Size((n, length) if dim % 2 else (length, k))
    part = QuantState(cut(scales, blocksize), shape, state.code, blocksize, state.quant_type, state.dtype)
    return cut(packed.detach().reshape(-1).view(torch.uint8), 2).view(-1, 1), part
