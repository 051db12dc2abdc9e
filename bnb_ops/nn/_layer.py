"""What layers with quantized weights share: conversions and checkpoints keep codes and statistics together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bnb_ops.nn._parameter import QuantizedParameter


class QuantizedLayer(torch.nn.Module):
    weight: Any
    _weight_names: tuple[str, ...] = ("weight",)
    # FSDP, export and `functional_call` swap a weight for a plain tensor of the same codes. This is each weight's own
    # `__dict__`, which outlives it and holds none of its data.
    _attributes: dict[str, dict[str, Any]] = {}  # noqa: RUF012

    def _statistics(self, name: str) -> dict[str, Tensor]:
        """The checkpoint's entries that go with a weight."""
        raise NotImplementedError

    def _is_statistic(self, name: str, key: str) -> bool:
        return key.startswith(f"{name}.")

    def _restored(
        self, name: str, data: Tensor, statistics: dict[str, Tensor], device: torch.device, clone: bool
    ) -> Any:
        """The weight that a checkpoint describes, or None if it is dense and torch can copy it in."""
        raise NotImplementedError

    def _not_quantized(self) -> RuntimeError:
        return RuntimeError(f"this {type(self).__name__} is not quantized yet: send it to a device, as in .to('cpu')")

    def _remembered(self, name: str, attribute: str) -> Any:
        return self._attributes.get(name, {}).get(attribute)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if isinstance(param, QuantizedParameter):
            self._attributes = self._attributes | {name: param.__dict__}

    def reset_parameters(self) -> None:
        # Drawing nothing, on `meta`, would take a twentieth of the time of loading a small model.
        if not all(parameter.is_meta for parameter in self.parameters(recurse=False)):
            super().reset_parameters()  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        portable = {name: attributes | {"module": None} for name, attributes in self._attributes.items()}
        return super().__getstate__() | {"_attributes": portable}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in self._weight_names:
            if name in self._parameters:
                setattr(self, name, self._parameters[name])

    @contextmanager
    def _without(self, names: list[str]) -> Iterator[None]:
        weights = {name: self._parameters[name] for name in names}
        self._parameters.update(dict.fromkeys(names))
        try:
            yield
        finally:
            self._parameters.update(weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLayer":
        names = [name for name in self._weight_names if isinstance(self._parameters.get(name), QuantizedParameter)]
        for name in names:
            weight = getattr(self, name)
            grad, weight.grad = weight.grad, None
            setattr(self, name, weight := weight.converted(fn))
            if grad is not None and weight.requires_grad:
                weight.grad = fn(grad)
        with self._without(names):
            super()._apply(fn, recurse)
        for name in self._attributes.keys() - names:
            if not (plain := getattr(self, name)).is_meta:
                attributes = self._attributes[name]
                attributes.update(QuantizedParameter.statistics_on(attributes, plain.device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._weight_names:
            destination.update({prefix + key: tensor.detach() for key, tensor in self._statistics(name).items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, local_metadata: dict[str, Any], *outcome: Any
    ) -> None:
        assign = local_metadata.get("assign_to_params_buffers", False)
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        weights, taken = {}, set()
        for name in own.keys() & self._weight_names:
            data, old = own[name], getattr(self, name)
            statistics = {key: value for key, value in own.items() if self._is_statistic(name, key)}
            device = data.device if assign or old.is_meta else old.device
            try:
                weight = self._restored(name, data.detach(), statistics, device, clone=not assign)
            except (ValueError, RuntimeError) as error:
                error_messages = outcome[-1]
                return error_messages.append(f"cannot load {prefix}{name}: {error}")
            if weight is not None:
                weights[name] = weight
                taken |= {prefix + key for key in (name, *statistics)}

        for name, weight in weights.items():
            old = getattr(self, name)
            setattr(
                self, name, old.replaced_by(weight) if isinstance(old, QuantizedParameter) and not assign else weight
            )
        with self._without(list(weights)):
            rest = {key: value for key, value in state_dict.items() if key not in taken}
            super()._load_from_state_dict(rest, prefix, local_metadata, *outcome)
