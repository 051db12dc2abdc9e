"""The state of a layer whose `weight` is int8."""

import torch
from torch import Tensor

from bnb_ops.nn._layer import QuantizedLayer
from bnb_ops.nn.params_int8 import Int8Params


class LayerInt8(QuantizedLayer):
    def _statistics(self) -> dict[str, Tensor]:
        absmax = getattr(self.weight, "SCB", None)
        if absmax is None or self.weight.dtype != torch.int8:
            return {}
        return {"SCB": absmax, "weight_format": torch.zeros((), dtype=torch.uint8, device="cpu")}

    def _is_statistic(self, name: str) -> bool:
        return name in ("SCB", "weight_format")

    def _restored(
        self, data: Tensor, statistics: dict[str, Tensor], device: torch.device, clone: bool
    ) -> Int8Params | None:
        if data.shape != self.weight.shape:
            raise ValueError(f"it has shape {list(data.shape)}, but the layer's is {list(self.weight.shape)}")
        trained = getattr(self.weight, "has_fp16_weights", False)
        if data.is_floating_point():
            if clone and self.weight.is_floating_point():
                return None
            weight = Int8Params(data, trained, trained)
            return weight if self.weight.is_floating_point() else weight.to(device)

        layout = statistics.get("weight_format", 0)
        if layout != "row" and torch.as_tensor(layout).flatten().tolist() != [0]:
            raise ValueError(f"weight_format {layout} is a retired tiled layout; only 0, by rows, can be read")
        absmax = statistics.get("SCB")
        if data.dtype != torch.int8 or absmax is None or not absmax.is_floating_point():
            raise ValueError(
                f"codes must be int8 and come with a float SCB, but these are {data.dtype} with {sorted(statistics)}"
            )
        if absmax.shape != data.shape[:1]:
            raise ValueError(f"SCB has shape {list(absmax.shape)}, but the weight has {len(data)} rows")
        absmax = absmax.to(device, torch.float32, copy=clone)
        if trained:
            dtype = self.weight.dtype if self.weight.is_floating_point() else torch.float16
            return Int8Params(
                torch.ops.bnb.dequantize_int8(data.to(device), absmax, dtype), self.weight.requires_grad, True
            )
        return Int8Params(data.to(device, copy=clone), SCB=absmax)
