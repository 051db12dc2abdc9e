"""Lion."""

from typing import Any

from torch import Tensor

from bnb_ops.optim.optimizer import Optimizer1State, Params
from bnb_ops.optim.settings import known


class Lion(Optimizer1State):
    """Steps by the sign of a mix of the gradient and its running mean."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **rounding: Any,
    ) -> None:
        super().__init__(
            "lion",
            params,
            lr,
            betas,
            0.0,
            weight_decay,
            optim_bits,
            args,
            min_8bit_size,
            is_paged=is_paged,
            **known(rounding),
        )


class Lion8bit(Lion, optim_bits=8):
    """With 8-bit state."""


class Lion32bit(Lion, optim_bits=32):
    """With 32-bit state."""


class PagedLion(Lion, is_paged=True):
    """With state that the GPU may page out."""


class PagedLion8bit(Lion, optim_bits=8, is_paged=True):
    """With paged 8-bit state."""


class PagedLion32bit(Lion, optim_bits=32, is_paged=True):
    """With paged 32-bit state."""
