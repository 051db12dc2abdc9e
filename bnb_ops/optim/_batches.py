"""From a group's parameters to operator calls. Hundreds of small tensors pass through here at every step."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from bnb_ops.optim.state import State


def by_override(
    params: list[Tensor], overrides: dict[int, dict[str, Any]]
) -> list[tuple[dict[str, Any], list[Tensor]]]:
    if not overrides or overrides.keys().isdisjoint(map(id, params)):
        return [({}, params)] if params else []
    parts: dict[str, tuple[dict[str, Any], list[Tensor]]] = {}
    for parameter in params:
        override = overrides.get(id(parameter), {})
        parts.setdefault(repr(override), (override, []))[1].append(parameter)
    return list(parts.values())


def local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor


def local_tensors(params: list[Any], clipped: bool) -> tuple[list[Tensor], list[Tensor]]:
    """A DTensor is stepped as its shard on this rank."""
    grads = [parameter.grad for parameter in params]
    if not any(hasattr(kind, "to_local") for kind in set(map(type, params))):
        return params, grads
    for i, parameter in enumerate(params):
        if hasattr(parameter, "to_local"):
            if clipped and not all(placement.is_replicate() for placement in parameter.placements):
                raise ValueError("max_unorm needs the norm of a whole parameter, so it cannot apply to a sharded one")
            grads[i] = grads[i].redistribute(placements=parameter.placements)
    return list(map(local, params)), list(map(local, grads))


def by_maps(tensors: list[Tensor], grads: list[Tensor], found: list[State]) -> list[Any]:
    """One call takes one pair of maps. They differ between devices, and in state that came with its own."""
    if len(found) == 1:
        return [(tensors, grads, found)]
    keys = [(id(state.get("qmap1")), id(state.get("qmap2"))) for state in found]
    if len(set(keys) - {(id(None), id(None))}) <= 1:
        return [(tensors, grads, found)]
    parts = defaultdict(list)
    for key, *member in zip(keys, tensors, grads, found, strict=True):
        parts[key].append(member)
    return [map(list, zip(*members, strict=True)) for members in parts.values()]


def _column(key: str, rows: list[State]) -> list[Tensor]:
    return [row[key] for row in rows] if rows and key in rows[0] else []


def call_operator(arguments: dict[str, Any], tensors: list[Tensor], grads: list[Tensor], found: list[State]) -> None:
    quantized = [state for state in found if "absmax1" in state]
    first = quantized[0] if quantized else {}
    torch.ops.bnb.optimizer_step.default(
        tensors,
        grads,
        _column("step", found),
        _column("state1", found),
        _column("state2", found),
        _column("absmax1", quantized),
        _column("absmax2", quantized),
        first.get("qmap1"),
        first.get("qmap2"),
        **arguments,
    )
