"""AdamW."""

from typing import Any

from torch import Tensor

from bnb_ops.optim.optimizer import Optimizer2State, Params
from bnb_ops.optim.settings import known, refuse


class AdamW(Optimizer2State):
    """Adam with decoupled weight decay, applied after the update."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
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


class AdamW8bit(AdamW, optim_bits=8, keeps=("optim_bits",)):
    """With 8-bit state."""


class AdamW32bit(AdamW, optim_bits=32, keeps=("optim_bits",)):
    """With 32-bit state."""


class PagedAdamW(AdamW, is_paged=True):
    """With state that the GPU may page out."""


class PagedAdamW8bit(AdamW, optim_bits=8, is_paged=True, keeps=("optim_bits",)):
    """With paged 8-bit state."""


class PagedAdamW32bit(AdamW, optim_bits=32, is_paged=True, keeps=("optim_bits",)):
    """With paged 32-bit state."""
