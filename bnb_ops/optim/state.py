"""A parameter's optimizer state: making it, and converting it to and from bitsandbytes' stored form."""

from typing import Any

import torch
from torch import Tensor

from bnb_ops.functional.maps import table
from bnb_ops.functional.optimizers import get_paged

BLOCK = 256
_MAPS = {"1": "signed", "2": "unsigned"}
_SMALLEST_PAGED = 100_000
# Tensors are stored a level down, where FSDP does not take them for shards of the parameter.
_STORED_TENSORS = "__bnb_optimizer_quant_state__"

State = dict[str, Any]
# An optimizer's own maps. Its parameters share them, so that one call can step them all.
Maps = dict[tuple[str, torch.device], Tensor]


def _planes(rule: str) -> dict[str, tuple[int, ...]]:
    """The leading sizes of `state1` and `state2`."""
    return {"adam": {"1": (), "2": ()}, "ademamix": {"1": (2,), "2": ()}}.get(rule, {"1": ()})  # type: ignore[return-value]


def new_state(parameter: Tensor, rule: str, quantized: bool, paged: bool, clipped: bool, maps: Maps) -> State:
    device = parameter.device
    dtype = torch.uint8 if quantized else torch.float32
    zeros = (
        get_paged
        if paged and parameter.numel() >= _SMALLEST_PAGED
        else lambda *shape, **like: torch.zeros(shape, **like)
    )
    # The count is a tensor, so that a captured step advances it.
    state: State = {"step": torch.zeros((), dtype=torch.int64, device=device)}
    for which, planes in _planes(rule).items():
        state[f"state{which}"] = zeros(*planes, *parameter.shape, dtype=dtype, device=device)
        if quantized:
            if (which, device) not in maps:
                maps[which, device] = table(_MAPS[which], device)
            state[f"qmap{which}"] = maps[which, device]
            state[f"absmax{which}"] = torch.zeros(
                *planes, -(-parameter.numel() // BLOCK), dtype=torch.float32, device=device
            )
    if clipped:
        state["unorm_vec"] = torch.zeros(1, dtype=torch.float32, device=device)  # bitsandbytes expects it on resuming
    return state


def to_stored(state: State) -> State:
    tensors = {key: value.detach() for key, value in state.items() if isinstance(value, Tensor) and key != "step"}
    rest = {key: value for key, value in state.items() if key not in tensors}
    return rest | {"step": int(state["step"]), _STORED_TENSORS: tensors} if state else {}


def flattened(stored: State) -> State:
    return {key: value for key, value in stored.items() if key != _STORED_TENSORS} | stored.get(_STORED_TENSORS, {})


def check_stored(stored: State, parameter: Tensor, rule: str) -> None:
    def need(key: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> None:
        if not isinstance(tensor := stored.get(key), Tensor):
            raise ValueError(f"it has no tensor {key!r}, only {sorted(stored)}")
        if tensor.is_meta:
            raise ValueError(f"its {key} is on the meta device, so it has no data")
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise ValueError(
                f"its {key} is {tensor.dtype} {list(tensor.shape)}, where {dtypes[0]} {list(shape)} is needed"
            )

    step = stored.get("step")
    if not isinstance(step, int | float | Tensor) or torch.as_tensor(step).numel() != 1 or not 0 <= step < 2**62:
        raise ValueError(f"its step cannot be {step}")
    quantized = getattr(stored.get("state1"), "dtype", None) == torch.uint8
    blocks, old_blocks = (-(-parameter.numel() // size) for size in (BLOCK, 2048))
    if "max1" in stored or (blocks != old_blocks and getattr(stored.get("absmax1"), "shape", ()) == (old_blocks,)):
        raise ValueError(
            f"it is scaled whole or in blocks of 2048, as before bitsandbytes 0.44; only blocks of {BLOCK} can be read"
        )
    if "state2" in stored and "2" not in _planes(rule):
        raise ValueError(f"it has a state2, so it is not from a {rule} optimizer")
    floats = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
    for which, planes in _planes(rule).items():
        need(f"state{which}", (*planes, *parameter.shape), (torch.uint8,) if quantized else floats)
        if quantized:
            need(f"qmap{which}", (256,), floats)
            need(f"absmax{which}", (*planes, blocks), floats)


def from_stored(stored: State, parameter: Tensor, rule: str, paged: bool, clipped: bool, maps: Maps) -> State:
    """`stored` has passed `check_stored`. Nothing of it is shared with the result."""
    state = new_state(parameter, rule, stored["state1"].dtype == torch.uint8, paged, clipped, maps)
    state["step"].fill_(int(stored["step"]))
    for key, value in stored.items():
        if key.startswith("qmap") and key in state:
            if not torch.equal(value.to(state[key]), state[key]):
                state[key] = value.to(state[key], copy=True)
        elif key not in state:
            state[key] = value
        elif key not in ("step", "unorm_vec"):
            state[key].copy_(value)
    if rule == "ademamix" and "absmax1" in state and parameter.numel() % BLOCK:
        _unshift_scales(state)
    return state


def _unshift_scales(state: State) -> None:
    """bitsandbytes' CUDA kernel wrote the slow moment's scales one place early, over the fast moment's last."""
    scales = state["absmax1"]
    if scales[1, -1] == 0 and state["absmax2"][-1] > 0:
        scales[1] = scales.flatten()[scales.shape[1] - 1 : -1].clone()
        # The lost scale is guessed from the block before. Any guess fades within a few dozen steps.
        scales[0, -1] = scales[0, -2] if scales.shape[1] > 1 else 0
