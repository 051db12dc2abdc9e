"""AdEMAMix."""

from typing import Any

from torch import Tensor

from bnb_ops.optim.optimizer import Optimizer2State, Params
from bnb_ops.optim.settings import known


class AdEMAMix(Optimizer2State):
    """AdamW plus `alpha` times a slow mean. `t_alpha` and `t_beta3` are steps of warm-up."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **rounding: Any,
    ) -> None:
        more = {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3, "is_paged": is_paged, **known(rounding)}
        super().__init__("ademamix", params, lr, betas, eps, weight_decay, optim_bits, None, min_8bit_size, **more)


class AdEMAMix8bit(AdEMAMix, optim_bits=8):
    """With 8-bit state."""


class AdEMAMix32bit(AdEMAMix, optim_bits=32):
    """With 32-bit state."""


class PagedAdEMAMix(AdEMAMix, is_paged=True):
    """With state that the GPU may page out."""


class PagedAdEMAMix8bit(AdEMAMix, optim_bits=8, is_paged=True):
    """With paged 8-bit state."""


class PagedAdEMAMix32bit(AdEMAMix, optim_bits=32, is_paged=True):
    """With paged 32-bit state."""
