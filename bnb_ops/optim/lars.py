"""LARS."""

from typing import Any

from torch import Tensor

from bnb_ops.optim.optimizer import Optimizer1State, Params
from bnb_ops.optim.settings import known, momentum_betas


class LARS(Optimizer1State):
    """SGD with momentum, whose direction is clipped to `max_unorm` times the parameter's norm."""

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
        max_unorm: float = 0.02,
        **rounding: Any,
    ) -> None:
        betas = momentum_betas(momentum, dampening, nesterov)
        super().__init__(
            "lars",
            params,
            lr,
            betas,
            0.0,
            weight_decay,
            optim_bits,
            args,
            min_8bit_size,
            max_unorm,
            nesterov=nesterov,
            **known(rounding),
        )


class LARS8bit(LARS, optim_bits=8):
    """With 8-bit state."""


class LARS32bit(LARS, optim_bits=32):
    """With 32-bit state."""


class PytorchLARS(LARS):
    """`LARS32bit` with a default learning rate."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        max_unorm: float = 0.02,
    ) -> None:
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, max_unorm=max_unorm)
