"""The state of many small parameters as views of a few flat tensors.

Handing a tensor to an operator costs the host more than stepping a small one costs a GPU.
"""

from itertools import chain
from operator import is_

import torch
from torch import Tensor

from bnb_ops.optim.state import BLOCK, State

KEYS = ("step", "state1", "state2", "absmax1", "absmax2")


class PackedStates:
    """Each parameter's part follows the one before, with `state1` and `state2` padded to whole blocks."""

    def __init__(self, params: list[Tensor], states: list[State]) -> None:
        self.params = params
        self.flat = {key: _pack(states, key) for key in KEYS if key in states[0]}
        self._values = _values_of(states)

    @staticmethod
    def suit(tensors: list[Tensor], states: list[State]) -> bool:
        kinds = {(s["state1"].device, s["state1"].dtype, id(s.get("qmap1")), id(s.get("qmap2"))) for s in states}
        # Packing copies the state once, which must not be felt or be recorded in a graph.
        return (
            len(tensors) >= 16
            and len(kinds) == 1
            and sum(map(Tensor.numel, tensors)) <= 1 << 27
            and not any(getattr(state["state1"], "is_paged", False) for state in states)
            and not (tensors[0].is_cuda and torch.cuda.is_current_stream_capturing())
        )

    def hold(self, states: list[State]) -> bool:
        """Whether these are exactly the states that were packed. Programs may replace any entry."""
        values = _values_of(states)
        return len(values) == len(self._values) and all(map(is_, values, self._values))


def _values_of(states: list[State]) -> list[Tensor]:
    return list(chain.from_iterable(map(dict.values, states)))


def _pack(states: list[State], key: str) -> Tensor:
    granule = BLOCK if key.startswith("state") else 1
    sizes = [-(-state[key].numel() // granule) * granule for state in states]
    flat = states[0][key].new_zeros(sum(sizes))
    for state, part in zip(states, flat.split(sizes), strict=True):
        state[key] = part[: state[key].numel()].view_as(state[key]).copy_(state[key])
    return flat
