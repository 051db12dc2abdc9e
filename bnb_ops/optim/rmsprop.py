"""RMSprop."""

from typing import Any

from torch import Tensor

from bnb_ops.optim.optimizer import Optimizer1State, Params
from bnb_ops.optim.settings import known, refuse


class RMSprop(Optimizer1State):
    """As `torch.optim.RMSprop`, without momentum or centring."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        **rounding: Any,
    ) -> None:
        refuse(momentum=momentum, centered=centered)
        super().__init__(
            "rmsprop", params, lr, (alpha, 0.0), eps, weight_decay, optim_bits, args, min_8bit_size, **known(rounding)
        )


class RMSprop8bit(RMSprop, optim_bits=8):
    """With 8-bit state."""


class RMSprop32bit(RMSprop, optim_bits=32):
    """With 32-bit state."""
