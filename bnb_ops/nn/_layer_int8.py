"""The state of a layer whose weights are int8."""

import torch
from torch import Tensor

from bnb_ops.nn._layer import QuantizedLayer
from bnb_ops.nn.params_int8 import Int8Params


def _key(name: str, statistic: str) -> str:
    """The format keeps the statistics of `weight` beside it, not under it."""
    return statistic if name == "weight" else f"{name}.{statistic}"


class LayerInt8(QuantizedLayer):
    def _absmax_for(self, weight: Tensor, name: str = "weight") -> Tensor | None:
        absmax = getattr(weight, "SCB", None)
        return self._remembered(name, "SCB") if absmax is None and not isinstance(weight, Int8Params) else absmax

    def _statistics(self, name: str) -> dict[str, Tensor]:
        weight = getattr(self, name)
        if weight.dtype != torch.int8 or (absmax := self._absmax_for(weight, name)) is None:
            return {}
        return {
            _key(name, "SCB"): absmax,
            _key(name, "weight_format"): torch.zeros((), dtype=torch.uint8, device="cpu"),
        }

    def _is_statistic(self, name: str, key: str) -> bool:
        return key in (_key(name, "SCB"), _key(name, "weight_format"))

    def _restored(
        self, name: str, data: Tensor, statistics: dict[str, Tensor], device: torch.device, clone: bool
    ) -> Int8Params | None:
        old = getattr(self, name)
        if data.shape != old.shape:
            raise ValueError(f"it has shape {list(data.shape)}, but the layer's is {list(old.shape)}")
        trained = getattr(old, "has_fp16_weights", False)
        if data.is_floating_point():
            if clone and old.is_floating_point():
                return None
            weight = Int8Params(data, trained, trained)
            return weight if old.is_floating_point() else weight.to(device)

        layout = statistics.get(_key(name, "weight_format"), 0)
        if layout != "row" and torch.as_tensor(layout).flatten().tolist() != [0]:
            raise ValueError(f"weight_format {layout} is a retired tiled layout; only 0, by rows, can be read")
        absmax = statistics.get(_key(name, "SCB"))
        if data.dtype != torch.int8 or absmax is None or not absmax.is_floating_point():
            raise ValueError(
                f"codes must be int8 and come with a float SCB, but these are {data.dtype} with {sorted(statistics)}"
            )
        if absmax.shape != data.shape[:-1]:
            raise ValueError(f"SCB has shape {list(absmax.shape)}, but the weight has {data.shape[:-1].numel()} rows")
        absmax = absmax.to(device, torch.float32, copy=clone)
        if trained:
            dtype = old.dtype if old.is_floating_point() else torch.float16
            return Int8Params(torch.ops.bnb.dequantize_int8(data.to(device), absmax, dtype), old.requires_grad, True)
        return Int8Params(data.to(device, copy=clone), SCB=absmax)
