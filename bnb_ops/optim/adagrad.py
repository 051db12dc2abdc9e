"""Adagrad."""

from typing import Any

from torch import Tensor

from bnb_ops.optim.optimizer import Optimizer1State, Params
from bnb_ops.optim.settings import known, refuse


class Adagrad(Optimizer1State):
    """As `torch.optim.Adagrad`, without decay of the rate or a starting sum."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        **rounding: Any,
    ) -> None:
        refuse(lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value)
        super().__init__(
            "adagrad", params, lr, (0.0, 0.0), eps, weight_decay, optim_bits, args, min_8bit_size, **known(rounding)
        )


class Adagrad8bit(Adagrad, optim_bits=8, keeps=("optim_bits",)):
    """With 8-bit state."""


class Adagrad32bit(Adagrad, optim_bits=32, keeps=("optim_bits",)):
    """With 32-bit state."""
