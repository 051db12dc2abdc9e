"""Stores any parameter of any module in 4 bits, and decodes it where it is read."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from bnb_ops.functional.four_bit import dequantize_4bit, quantize_4bit, stored_state
from bnb_ops.functional.quant_state import QuantState


class Bnb4bitParametrization(Module):
    def __init__(self, quant_state: QuantState) -> None:
        super().__init__()
        self.quant_state = quant_state
        self._in_forward = False
        self._decoded: Tensor | None = None

    def forward(self, packed: Tensor) -> Tensor:
        if self._decoded is not None:
            return self._decoded
        state = self.quant_state
        # Offloading moves the bytes alone.
        decoded = dequantize_4bit(packed, state if state.absmax.device == packed.device else state.moved(packed.device))
        if self._in_forward:
            self._decoded = decoded
        return decoded

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Bnb4bitParametrization":
        state = self.quant_state
        like = fn(state.absmax.new_empty(0, dtype=state.dtype))
        self.quant_state = state.moved(state.absmax.device if like.is_meta else like.device)
        self.quant_state.dtype = like.dtype
        return self


def replace_parameter_4bit(
    module: Module,
    param_name: str,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    blocksize: int | None = None,
) -> None:
    dense = _parameter(module, param_name).detach()
    packed, state = quantize_4bit(
        dense, blocksize=blocksize, compress_statistics=compress_statistics, quant_type=quant_type
    )
    _register(module, param_name, packed, state)


def replace_parameter_4bit_prequantized(
    module: Module, param_name: str, qs_dict: Mapping[str, Any], device: torch.device | str | int
) -> None:
    """For a parameter that already holds packed bytes. `qs_dict` has the entries that were saved beside them."""
    packed = _parameter(module, param_name).detach().to(device)
    _register(module, param_name, packed, stored_state(packed, qs_dict, device))


def _parameter(module: Module, name: str) -> Tensor:
    if not isinstance(parameter := getattr(module, name), torch.nn.Parameter):
        raise TypeError(f"{name!r} of this {type(module).__name__} is a {type(parameter).__name__}, not a Parameter")
    return parameter


def _as_bytes(packed: Tensor, state: QuantState) -> Tensor:
    """Casts of a module skip integers. A wider dtype's padding is dropped."""
    return packed.reshape(-1).view(torch.uint8)[: (math.prod(state.shape) + 1) // 2].view(-1, 1)


def _register(module: Module, name: str, packed: Tensor, state: QuantState) -> None:
    setattr(module, name, torch.nn.Parameter(_as_bytes(packed, state), requires_grad=False))
    parametrize.register_parametrization(module, name, Bnb4bitParametrization(state), unsafe=True)
    module.register_forward_pre_hook(partial(_mark_forward, name, True))
    # Checkpointing ends a recomputation by raising, and the decoded weight must not outlive that.
    module.register_forward_hook(partial(_mark_forward, name, False), always_call=True)
    module.register_state_dict_post_hook(partial(_save, name))
    module.register_load_state_dict_pre_hook(partial(_load, name))


def _decoder(module: Any, name: str) -> Bnb4bitParametrization | None:
    """None once the user has removed the parametrization, which leaves the hooks behind."""
    return module.parametrizations[name][0] if parametrize.is_parametrized(module, name) else None


def _mark_forward(name: str, inside: bool, module: Module, *_: Any) -> None:
    if not torch.compiler.is_compiling() and (decoder := _decoder(module, name)):
        decoder._in_forward, decoder._decoded = inside, None


def _save(name: str, module: Module, state_dict: dict[str, Tensor], prefix: str, _: Any) -> None:
    if decoder := _decoder(module, name):
        state_dict[prefix + name] = state_dict.pop(f"{prefix}parametrizations.{name}.original")
        for key, tensor in decoder.quant_state.as_dict(packed=True).items():
            state_dict[f"{prefix}{name}.{key}"] = tensor


def _load(name: str, module: Module, state_dict: dict[str, Tensor], prefix: str, *outcome: Any) -> None:
    key = prefix + name
    if key not in state_dict or not (decoder := _decoder(module, name)):
        return
    packed, old = state_dict.pop(key), decoder.quant_state
    statistics = {entry: state_dict.pop(entry) for entry in list(state_dict) if entry.startswith(f"{key}.")}
    try:
        if packed.is_meta:
            raise ValueError("it is on the meta device, so it has no data")
        state = stored_state(packed, statistics, old.absmax.device)
        if state.shape != old.shape:
            raise ValueError(f"it has shape {list(state.shape)}, but the parameter's is {list(old.shape)}")
    except (ValueError, RuntimeError) as error:
        error_messages = outcome[-1]
        return error_messages.append(f"cannot load {key}: {error}")
    decoder.quant_state = state.moved(old.absmax.device, clone=True)
    decoder.quant_state.dtype = old.dtype
    state_dict[f"{prefix}parametrizations.{name}.original"] = _as_bytes(packed, state)
