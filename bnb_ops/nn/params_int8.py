"""The parameter that holds an int8 weight."""

from typing import Any

import torch
from torch import Tensor

from bnb_ops.nn._parameter import QuantizedParameter


class Int8Params(QuantizedParameter):
    """Dense until the first `.to()` that names a real device; int8 from then on, with each row's absmax in `SCB`.

    With `has_fp16_weights` it stays dense, and can be trained.
    """

    SCB: Tensor | None
    has_fp16_weights: bool

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = True,
        has_fp16_weights: bool = False,
        CB: Tensor | None = None,
        SCB: Tensor | None = None,
        **kwargs: Any,  # whatever other libraries left in an old parameter's __dict__
    ) -> "Int8Params":
        if data is None:
            data = torch.empty(0) if CB is None else CB
        self = Tensor._make_subclass(cls, data, requires_grad and data.is_floating_point())
        self.has_fp16_weights = has_fp16_weights
        self.SCB = SCB
        return self

    @property
    def CB(self) -> Tensor | None:
        """The codes: this parameter's own data, never a second copy."""
        return self.data if self.holds_codes() else None

    @CB.setter
    def CB(self, codes: Tensor | None) -> None:
        if codes is not None:
            self.requires_grad_(False).data = codes

    def holds_codes(self) -> bool:
        return self.dtype == torch.int8

    def _wants_quantizing(self) -> bool:
        return not self.has_fp16_weights

    def _quantize(self, device: torch.device) -> None:
        self.CB, self.SCB, _ = torch.ops.bnb.quantize_int8.default(self.data.to(device))

    def to(self, *args: Any, **kwargs: Any) -> "Int8Params":
        # accelerate sends a weight that is bound for the CPU through GPU 0, to quantize it.
        if args == (0,) and self.is_cpu and not torch.accelerator.is_available():
            args = ("cpu",)
        return super().to(*args, **kwargs)
