"""The products under `torch.vmap`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def _each_sample(op: Any, info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    def sample(index: int) -> list[Any]:
        return [a if dim is None else a.select(dim, index) for a, dim in zip(arguments, dims, strict=True)]

    return torch.stack([op(*sample(index)) for index in range(info.batch_size)]), 0


def _as_more_rows(op: Any, info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    if any(dim is not None for dim in dims[1:]):
        return _each_sample(op, info, dims, *arguments)
    return op(arguments[0].movedim(dims[0], 0), *arguments[1:]), 0


for _op, _rule in [
    (torch.ops.bnb.linear_4bit.default, _as_more_rows),
    (torch.ops.bnb.linear_4bit_transposed.default, _as_more_rows),
    (torch.ops.bnb.grouped_linear_4bit.default, _each_sample),
    (torch.ops.bnb.grouped_linear_4bit_transposed.default, _each_sample),
    (torch.ops.bnb.grouped_linear_int8.default, _each_sample),
    (torch.ops.bnb.grouped_linear_int8_transposed.default, _each_sample),
    (torch.ops.bnb.linear_int8.default, _each_sample),  # one sample's outliers must not change another's result
]:
    torch.library.register_vmap(_op, partial(_rule, _op))
