"""SGD with momentum."""

from typing import Any

from torch import Tensor

from bnb_ops.optim.optimizer import Optimizer1State, Params
from bnb_ops.optim.settings import known, momentum_betas


class SGD(Optimizer1State):
    """As `torch.optim.SGD`. Without momentum there is no state to shrink, so that is refused."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        **rounding: Any,
    ) -> None:
        betas = momentum_betas(momentum, dampening, nesterov)
        super().__init__(
            "momentum",
            params,
            lr,
            betas,
            0.0,
            weight_decay,
            optim_bits,
            args,
            min_8bit_size,
            nesterov=nesterov,
            **known(rounding),
        )


class SGD8bit(SGD, optim_bits=8):
    """With 8-bit state."""


class SGD32bit(SGD, optim_bits=32):
    """With 32-bit state."""
