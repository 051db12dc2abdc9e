"""Adam."""

from typing import Any

from torch import Tensor

from bnb_ops.optim.optimizer import Optimizer2State, Params
from bnb_ops.optim.settings import known, refuse


class Adam(Optimizer2State):
    """Adam. As in bitsandbytes, its weight decay is decoupled."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **rounding: Any,
    ) -> None:
        refuse(amsgrad=amsgrad)
        super().__init__(
            "adam",
            params,
            lr,
            betas,
            eps,
            weight_decay,
            optim_bits,
            args,
            min_8bit_size,
            is_paged=is_paged,
            **known(rounding),
        )


class Adam8bit(Adam, optim_bits=8, keeps=("optim_bits",)):
    """With 8-bit state."""


class Adam32bit(Adam, optim_bits=32, keeps=("optim_bits",)):
    """With 32-bit state."""


class PagedAdam(Adam, is_paged=True, keeps=("is_paged",)):
    """With state that the GPU may page out."""


class PagedAdam8bit(Adam, optim_bits=8, is_paged=True, keeps=("optim_bits", "is_paged")):
    """With paged 8-bit state."""


class PagedAdam32bit(Adam, optim_bits=32, is_paged=True, keeps=("optim_bits", "is_paged")):
    """With paged 32-bit state."""
