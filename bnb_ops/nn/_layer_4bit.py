"""The state of a layer whose `weight` is 4-bit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bnb_ops.functional.quant_state import QuantState
from bnb_ops.nn._layer import QuantizedLayer
from bnb_ops.nn.params_4bit import Params4bit


class Layer4bit(QuantizedLayer):
    # FSDP swaps the weight for a plain tensor of the same bytes, so the layer remembers their state too.
    quant_state: QuantState | None = None
    quant_storage = torch.uint8

    def _dense_shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _known_state(self, weight: Tensor) -> QuantState | None:
        if isinstance(weight, Params4bit) and not weight.holds_codes():
            return None
        state = getattr(weight, "quant_state", None)
        return self.quant_state if state is None else state

    def _state_for(self, weight: Tensor) -> QuantState:
        state = getattr(weight, "quant_state", None)
        if state is not None:
            return state
        if (state := self._known_state(weight)) is None:
            raise self._not_quantized()
        if weight.is_floating_point() and weight.dtype != self.quant_storage:
            raise RuntimeError(
                f"the packed weight was cast from {self.quant_storage} to {weight.dtype}, which destroys it: "
                "under FSDP, quant_storage must equal the mixed precision policy's param_dtype"
            )
        return state

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight" and isinstance(param, Params4bit):
            param.belong_to(self)
            self.quant_state = self._known_state(param)
            self.quant_storage = param.dtype if param.holds_codes() else param.quant_storage

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        weight = self._parameters.get("weight")
        if type(weight) is torch.nn.Parameter and hasattr(weight, "bnb_quantized"):  # as bitsandbytes pickles it
            weight = Params4bit(weight.data, **weight.__dict__)
        if weight is not None:
            self.weight = weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Layer4bit":
        super()._apply(fn, recurse)
        if self.quant_state is not None and not self.weight.is_meta:
            self.quant_state = self._state_for(self.weight)
            if self.quant_state.absmax.device != self.weight.device:
                self.quant_state.to(self.weight.device)
        return self

    def _statistics(self) -> dict[str, Tensor]:
        state = self._known_state(self.weight)
        return (
            {} if state is None else {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
        )

    def _is_statistic(self, name: str) -> bool:
        return name.startswith("weight.")

    def _restored(
        self, data: Tensor, statistics: dict[str, Tensor], device: torch.device, clone: bool
    ) -> Params4bit | None:
        if statistics:
            weight = Params4bit.from_prequantized(data.to(device, copy=clone), statistics, device=device)
            assert weight.quant_state is not None
            weight.quant_state = weight.quant_state.moved(device, clone=clone)
            if weight.quant_state.shape != self._dense_shape():
                raise ValueError(
                    f"it has shape {list(weight.quant_state.shape)}, but the layer's is {list(self._dense_shape())}"
                )
            return weight
        if data.shape != self._dense_shape() or not data.is_floating_point():
            raise ValueError(
                f"{data.dtype} {list(data.shape)} is no dense weight of shape {list(self._dense_shape())}, "
                "and packed bytes need the `weight.absmax` and other entries that were saved with them"
            )
        if not isinstance(self.weight, Params4bit) or (clone and not self.weight.holds_codes()):
            return None
        settings: dict[str, Any] = self.weight.__dict__ | {"bnb_quantized": False, "quant_state": None, "module": None}
        weight = Params4bit(data, **settings)
        return weight.to(device) if self.weight.holds_codes() else weight
