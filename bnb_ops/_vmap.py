"""Under `torch.vmap`, a 4-bit product takes the whole batch as more rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def _batched(op: Any, info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    if all(dim is None for dim in dims[1:]):
        return op(arguments[0].movedim(dims[0], 0), *arguments[1:]), 0

    def sample(index: int) -> list[Any]:
        return [a if dim is None else a.select(dim, index) for a, dim in zip(arguments, dims, strict=True)]

    return torch.stack([op(*sample(index)) for index in range(info.batch_size)]), 0


for _op in (torch.ops.bnb.linear_4bit.default, torch.ops.bnb.linear_4bit_transposed.default):
    torch.library.register_vmap(_op, partial(_batched, _op))
