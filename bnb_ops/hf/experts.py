"""Quantizes the fused experts of transformers' mixtures, whose matrices are stacked in 3-D parameters."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from bnb_ops.functional.four_bit import dequantize_4bit, grouped_linear_4bit
from bnb_ops.nn._layer import QuantizedLayer
from bnb_ops.nn._layer_4bit import Layer4bit
from bnb_ops.nn._layer_int8 import LayerInt8
from bnb_ops.nn._parameter import QuantizedParameter
from bnb_ops_switch import internals


class QuantizedExperts(QuantizedLayer):
    """Mixed into a model's own experts class, which keeps its gate and activation.

    Every stack is stored as [experts, outputs, inputs], also where the dense one is transposed.
    """

    is_transposed: bool
    dense_dtype: torch.dtype
    _shapes: dict[str, torch.Size]
    # For each stack, the low-rank terms of the running call: `up` [experts, outputs, rank], `down` and a factor.
    adapters: dict[str, list[tuple[Tensor, Tensor, float]]] = {}  # noqa: RUF012

    def _multiply(self, name: str, x: Tensor, routes: Tensor) -> Tensor:
        raise NotImplementedError

    def _decoded(self, name: str) -> Tensor:
        raise NotImplementedError

    def _dense_shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def reoriented(self, stack: Tensor) -> Tensor:
        """From the dense class's layout to the stored one, or back."""
        return stack.mT if self.is_transposed else stack

    def dense(self, name: str) -> Tensor:
        return self.reoriented(self._decoded(name))

    def stand_in(self, name: str) -> Tensor:
        """Has the dense stack's shape, dtype and device, and none of its memory."""
        return self.reoriented(getattr(self, name).new_empty((), dtype=self.dense_dtype).expand(self._shapes[name]))

    def requantize(self, name: str, dense: Tensor) -> None:
        setattr(self, name, getattr(self, name).like(self.reoriented(dense)).to(dense.device))

    def restore_dense_class(self, dtype: torch.dtype) -> None:
        stacks = {name: self.dense(name).to(dtype).contiguous() for name in self._weight_names}
        self.__class__ = type(self).__bases__[1]
        del self._attributes, self._shapes, self._weight_names, self.dense_dtype
        for name, stack in stacks.items():
            setattr(self, name, torch.nn.Parameter(stack))

    def _project(self, name: str, x: Tensor, routes: Tensor) -> Tensor:
        result = self._multiply(name, x, routes)
        if self.has_bias:
            result = result + getattr(self, f"{name}_bias")[routes].to(result.dtype)
        for up, down, factor in self.adapters.get(name, ()):
            # All experts' adapters make one small product, of which each route keeps its own part.
            own = routes.unsqueeze(-1) == torch.arange(len(down), device=routes.device)
            reduced = (x.to(down.dtype) @ down.flatten(0, 1).t()).unflatten(-1, down.shape[:2])
            kept = torch.where(own.unsqueeze(-1), reduced * factor, 0).flatten(-2)
            result = result + (kept @ up.mT.flatten(0, 1)).to(result.dtype)
        return result

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first, second = self._weight_names
        widened = self._project(first, hidden_states.unsqueeze(1), top_k_index).flatten(0, 1)
        active = internals.activate_experts(self, widened).unflatten(0, top_k_index.shape)
        results = internals.norm_experts(self, self._project(second, active, top_k_index), top_k_index)
        return (top_k_weights.to(results.dtype).unsqueeze(1) @ results).squeeze(1).to(hidden_states.dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()


class Experts4bit(QuantizedExperts, Layer4bit):
    compute_dtype: torch.dtype | None

    def _multiply(self, name: str, x: Tensor, routes: Tensor) -> Tensor:
        weight = getattr(self, name)
        return grouped_linear_4bit(x, routes, weight, self._state_for(weight, name), self.compute_dtype)

    def _decoded(self, name: str) -> Tensor:
        weight = getattr(self, name)
        return dequantize_4bit(weight.data, self._state_for(weight, name))


class ExpertsInt8(QuantizedExperts, LayerInt8):
    threshold: float

    def _multiply(self, name: str, x: Tensor, routes: Tensor) -> Tensor:
        weight = getattr(self, name)
        if (absmax := self._absmax_for(weight, name)) is None:
            raise self._not_quantized()
        return torch.ops.bnb.grouped_linear_int8.default(x, routes, weight, absmax, self.threshold)

    def _decoded(self, name: str) -> Tensor:
        weight = getattr(self, name)
        return torch.ops.bnb.dequantize_int8(weight, self._absmax_for(weight, name), self.dense_dtype)


@cache
def _mixed(quantized: type, dense: type) -> type:
    # Under the dense name, by which models list the modules that must not be split.
    return type(dense.__name__, (quantized, dense), {})


def _blank(quantized: type, dense: type) -> Any:
    return object.__new__(_mixed(quantized, dense))


def convert(module: Any, quantized: type, model_weight: QuantizedParameter, **settings: Any) -> None:
    """In place. The stacks take `model_weight`'s settings, and quantize when they are sent to a device."""
    names = internals.expert_stacks(module)
    module.__class__ = _mixed(quantized, module.__class__)
    stacks = {name: module.reoriented(getattr(module, name).detach()) for name in names}
    shapes = {name: stack.shape for name, stack in stacks.items()}
    vars(module).update(settings, _weight_names=names, _shapes=shapes, dense_dtype=stacks[names[0]].dtype)
    for name, stack in stacks.items():
        setattr(module, name, model_weight.like(stack))
