"""Linear layers with 4-bit weights."""

from typing import Any

import torch
from torch import Tensor

from bnb_ops.functional.four_bit import linear_4bit
from bnb_ops.nn._layer_4bit import Layer4bit
from bnb_ops.nn.params_4bit import Params4bit


class Linear4bit(Layer4bit, torch.nn.Linear):
    """Load dense weights into it, then send it to a device, which quantizes them.

    A 16-bit `compute_dtype` casts the input to it, and the result back. Sums are always in float32.
    """

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
    ) -> None:
        super().__init__(input_features, output_features, bias, device)
        self.compute_dtype = compute_dtype
        self.weight = Params4bit(
            self.weight.data,
            compress_statistics=compress_statistics,
            quant_type=quant_type,
            quant_storage=quant_storage,
        )

    def _dense_shape(self, name: str) -> tuple[int, int]:
        return self.out_features, self.in_features

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return linear_4bit(x, weight, self._state_for(weight), self.bias, self.compute_dtype)


class _LinearOfOneType(Linear4bit):
    _quant_type: str

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
    ) -> None:
        super().__init__(
            input_features,
            output_features,
            bias,
            compute_dtype,
            compress_statistics,
            self._quant_type,
            quant_storage,
            device,
        )


class LinearNF4(_LinearOfOneType):
    _quant_type = "nf4"


class LinearFP4(_LinearOfOneType):
    _quant_type = "fp4"
