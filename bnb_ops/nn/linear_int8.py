"""The LLM.int8 linear layer."""

from typing import Any

import torch
from torch import Tensor

from bnb_ops.functional.int8 import MatmulLtState, linear_int8
from bnb_ops.nn._layer_int8 import LayerInt8
from bnb_ops.nn.params_int8 import Int8Params


class Linear8bitLt(LayerInt8, torch.nn.Linear):
    """With `has_fp16_weights=False`, load dense weights into it and send it to a device, which quantizes them.

    Otherwise it keeps and trains a float weight, and quantizes that for each call. Input columns that hold a
    magnitude of `threshold` or more are not quantized; 0 means none.
    """

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        threshold: float = 0.0,
        index: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__(input_features, output_features, bias, device)
        self.threshold = threshold
        self.index = index
        self.weight = Int8Params(self.weight.data, requires_grad=has_fp16_weights, has_fp16_weights=has_fp16_weights)

    @property
    def state(self) -> MatmulLtState:
        return _LayerState(self)

    @state.setter
    def state(self, state: MatmulLtState) -> None:
        self.threshold = state.threshold
        self.state.SCB = state.SCB

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        theirs = attributes.pop("state", None)  # as bitsandbytes pickles it
        super().__setstate__(attributes)
        if theirs is not None:
            self.weight = Int8Params(self.weight.data, self.weight.requires_grad, **self.weight.__dict__)
            self.state = theirs

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return linear_int8(x, weight, self._absmax_for(weight), self.threshold, self.bias)


class _LayerState(MatmulLtState):
    """Callers look for the codes and scales here as well as on the weight. As a view, it cannot go stale."""

    _layer: Linear8bitLt

    def __init__(self, layer: Linear8bitLt) -> None:
        vars(self)["_layer"] = layer

    def _owner(self, name: str) -> Any:
        return self._layer if name == "threshold" else self._layer.weight

    def __getattribute__(self, name: str) -> Any:
        return getattr(self._owner(name), name) if name in _SHARED else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Callers assign None to clear a cache, and there is none.
        if name in _SHARED and value is not None:
            setattr(self._owner(name), name, value)


_SHARED = ("CB", "SCB", "threshold", "has_fp16_weights")


def maybe_rearrange_weight(*hook_arguments: Any) -> None:
    """A layer that bitsandbytes pickled names this as a loading hook. Ours check the format themselves."""
