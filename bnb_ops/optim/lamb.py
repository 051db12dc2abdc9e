"""LAMB."""

from typing import Any

from torch import Tensor

from bnb_ops.optim.optimizer import Optimizer2State, Params
from bnb_ops.optim.settings import known, refuse


class LAMB(Optimizer2State):
    """Adam, whose direction is clipped to `max_unorm` times the parameter's norm."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 1.0,
        **rounding: Any,
    ) -> None:
        refuse(amsgrad=amsgrad)
        more = {"bias_correction": bias_correction, "adam_w_mode": adam_w_mode, **known(rounding)}
        super().__init__(
            "lamb", params, lr, betas, eps, weight_decay, optim_bits, args, min_8bit_size, max_unorm, **more
        )


class LAMB8bit(LAMB, optim_bits=8):
    """With 8-bit state."""


class LAMB32bit(LAMB, optim_bits=32):
    """With 32-bit state."""
