"""8-bit codes into any ascending map of 256 values, scaled by block."""

import torch
from torch import Tensor

from bnb_ops.functional._destination import deliver, deliver_quantized
from bnb_ops.functional.maps import table
from bnb_ops.functional.quant_state import QuantState, state_of


def _map_for(code: Tensor | None, device: torch.device) -> Tensor:
    return table("signed", device) if code is None else code.to(device, torch.float32)


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> tuple[Tensor, QuantState]:
    """`code` defaults to the signed dynamic map. `nested` quantizes the scales too."""
    code = _map_for(code, A.device)
    nested_map = table("signed", A.device) if nested else None
    codes, scales, *nesting = torch.ops.bnb.quantize_blockwise.default(A, code, blocksize, nested_map)
    codes, scales = deliver_quantized(codes, scales, out, absmax)
    return codes, state_of(scales, nesting, nested_map, blocksize, code=code, blocksize=blocksize, dtype=A.dtype)


def dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    """Without a state it decodes plain scales, to float32."""
    state = quant_state
    if state is None:
        if absmax is None or nested:
            raise ValueError("dequantize_blockwise needs quant_state, or else the absmax of plain scales")
        state = QuantState(absmax, code=code, blocksize=blocksize, dtype=torch.float32 if out is None else out.dtype)
    nesting = state.nested_arguments(state.blocksize)
    decoded = torch.ops.bnb.dequantize_blockwise.default(
        A, state.absmax, _map_for(state.code, A.device), state.blocksize, state.dtype, *nesting
    )
    return deliver(decoded, out)
