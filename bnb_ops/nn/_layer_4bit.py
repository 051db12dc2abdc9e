"""The state of a layer whose weights are 4-bit."""

from typing import Any

import torch
from torch import Tensor

from bnb_ops.functional.quant_state import QuantState
from bnb_ops.nn._layer import QuantizedLayer
from bnb_ops.nn.params_4bit import Params4bit


def _of_weight(attribute: str) -> Any:
    """Programs written for bitsandbytes look for these on the layer too."""

    def assign(layer: QuantizedLayer, value: Any) -> None:
        if layer._remembered("weight", attribute) is not value:
            layer._attributes = layer._attributes | {"weight": layer._attributes.get("weight", {}) | {attribute: value}}

    return property(lambda layer: layer._remembered("weight", attribute), assign)


class Layer4bit(QuantizedLayer):
    quant_state = _of_weight("quant_state")
    quant_storage = _of_weight("quant_storage")

    def _dense_shape(self, name: str) -> tuple[int, ...]:
        raise NotImplementedError

    def _known_state(self, weight: Tensor, name: str) -> QuantState | None:
        if isinstance(weight, Params4bit) and not weight.holds_codes():
            return None
        state = getattr(weight, "quant_state", None)
        return self._remembered(name, "quant_state") if state is None else state

    def _state_for(self, weight: Tensor, name: str = "weight") -> QuantState:
        state = getattr(weight, "quant_state", None)
        if state is not None:
            return state
        if (state := self._known_state(weight, name)) is None:
            raise self._not_quantized()
        if weight.is_floating_point() and weight.dtype != (storage := self._remembered(name, "quant_storage")):
            raise RuntimeError(
                f"the packed weight was cast from {storage} to {weight.dtype}, which destroys it: "
                "under FSDP, quant_storage must equal the mixed precision policy's param_dtype"
            )
        return state

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "weight" and isinstance(param, Params4bit):
            param.belong_to(self)
            if param.holds_codes() and param.quant_state is None:
                param.quant_state = self.quant_state
        super().register_parameter(name, param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        weight = self._parameters.get("weight")
        if type(weight) is torch.nn.Parameter and hasattr(weight, "bnb_quantized"):  # as bitsandbytes pickles it
            self.weight = Params4bit(weight.data, **weight.__dict__)

    def _statistics(self, name: str) -> dict[str, Tensor]:
        state = self._known_state(getattr(self, name), name)
        return {} if state is None else {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}

    def _restored(
        self, name: str, data: Tensor, statistics: dict[str, Tensor], device: torch.device, clone: bool
    ) -> Params4bit | None:
        old, shape = getattr(self, name), self._dense_shape(name)
        if statistics:
            weight = Params4bit.from_prequantized(data.to(device, copy=clone), statistics, device=device)
            assert weight.quant_state is not None
            weight.quant_state = weight.quant_state.moved(device, clone=clone)
            weight.scale_search = getattr(old, "scale_search", False)
            if weight.quant_state.shape != shape:
                raise ValueError(f"it has shape {list(weight.quant_state.shape)}, but the layer's is {list(shape)}")
            return weight
        if data.shape != shape or not data.is_floating_point():
            raise ValueError(
                f"{data.dtype} {list(data.shape)} is no dense weight of shape {list(shape)}, "
                f"and packed bytes need the `{name}.absmax` and other entries that were saved with them"
            )
        if not isinstance(old, Params4bit) or (clone and not old.holds_codes()):
            return None
        return old.like(data).to(device) if old.holds_codes() else old.like(data)
