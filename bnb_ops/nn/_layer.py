"""What layers with a quantized `weight` share: conversions and checkpoints keep codes and statistics together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bnb_ops.nn._parameter import QuantizedParameter


class QuantizedLayer(torch.nn.Module):
    weight: Any

    def _statistics(self) -> dict[str, Tensor]:
        """The checkpoint's entries besides `weight` and `bias`."""
        raise NotImplementedError

    def _is_statistic(self, name: str) -> bool:
        raise NotImplementedError

    def _restored(self, data: Tensor, statistics: dict[str, Tensor], device: torch.device, clone: bool) -> Any:
        """The weight that a checkpoint describes, or None if it is dense and torch can copy it in."""
        raise NotImplementedError

    def _not_quantized(self) -> RuntimeError:
        return RuntimeError(f"this {type(self).__name__} is not quantized yet: send it to a device, as in .to('cpu')")

    @contextmanager
    def _without_weight(self) -> Iterator[None]:
        weight, self._parameters["weight"] = self._parameters["weight"], None
        try:
            yield
        finally:
            self._parameters["weight"] = weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLayer":
        weight = self._parameters.get("weight")
        if not isinstance(weight, QuantizedParameter):
            return super()._apply(fn, recurse)
        grad, weight.grad = weight.grad, None
        self.weight = weight.converted(fn)
        if grad is not None and self.weight.requires_grad:
            self.weight.grad = fn(grad)
        with self._without_weight():
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self._statistics().items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, local_metadata: dict[str, Any], *outcome: Any
    ) -> None:
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        statistics = {name: state_dict[prefix + name] for name in names if self._is_statistic(name)}
        if (data := state_dict.get(prefix + "weight")) is None:
            return super()._load_from_state_dict(state_dict, prefix, local_metadata, *outcome)

        assign = local_metadata.get("assign_to_params_buffers", False)
        device = data.device if assign or self.weight.is_meta else self.weight.device
        try:
            weight = self._restored(data.detach(), statistics, device, clone=not assign)
        except (ValueError, RuntimeError) as error:
            error_messages = outcome[-1]
            return error_messages.append(f"cannot load {prefix}weight: {error}")
        if weight is None:
            return super()._load_from_state_dict(state_dict, prefix, local_metadata, *outcome)

        in_place = isinstance(self.weight, QuantizedParameter) and not assign
        self.weight = self.weight.replaced_by(weight) if in_place else weight
        taken = {prefix + name for name in ("weight", *statistics)}
        with self._without_weight():
            rest = {key: value for key, value in state_dict.items() if key not in taken}
            super()._load_from_state_dict(rest, prefix, local_metadata, *outcome)
