"""The base of every optimizer. It keeps state and settings; one operator call steps a whole group."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from bnb_ops.functional.optimizers import rule_of
from bnb_ops.optim import _batches
from bnb_ops.optim import state as states
from bnb_ops.optim._packing import PackedStates
from bnb_ops.optim._variants import OptimizerType
from bnb_ops.optim.overrides import GlobalOptimManager
from bnb_ops.optim.settings import check_settings, operator_arguments

__all__ = ["GlobalOptimManager", "Optimizer1State", "Optimizer2State", "Optimizer8bit", "Params"]

Params = Iterable[Tensor] | Iterable[dict[str, Any]]


@dataclass
class _Sealed:
    """Keeps loaded state from torch's loader, which would cast it to the parameter's dtype."""

    state: states.State


class Optimizer8bit(torch.optim.Optimizer, metaclass=OptimizerType):
    """`stochastic_rounding` applies to bfloat16 parameters. Its noise depends on `seed` alone, so replicas agree."""

    def __init__(
        self,
        optimizer_name: str,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, ...] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
        *,
        stochastic_rounding: bool = False,
        seed: int = 0,
        **more_defaults: Any,
    ) -> None:
        given = {
            "optim_bits": optim_bits,
            "min_8bit_size": min_8bit_size,
            "max_unorm": max_unorm,
            "skip_zeros": skip_zeros,
        }
        # These are not saved with the groups. `args` wins over them, as in bitsandbytes.
        self.args = SimpleNamespace(**{name: getattr(args, name, value) for name, value in given.items()})
        self.optimizer_name = optimizer_name
        self.is_paged = is_paged
        self._has_duplicates = False
        self._packed: dict[int, PackedStates | None] = {}
        self._maps: states.Maps = {}
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"stochastic_rounding": stochastic_rounding, "seed": seed} | more_defaults)

    @property
    def optim_bits(self) -> int:
        return self.args.optim_bits

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_settings(self.optimizer_name, vars(self.args) | self.defaults | param_group)
        super().add_param_group(param_group)
        self._has_duplicates |= len(set(param_group["params"])) < len(param_group["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_groups()
        return loss

    # A step is one operator already. Tracing it would gain nothing, and recompile for each new learning rate.
    @torch._disable_dynamo
    def _step_groups(self) -> None:
        overrides = GlobalOptimManager.get_instance().by_id()
        for number, group in enumerate(self.param_groups):
            listed = dict.fromkeys(group["params"]) if self._has_duplicates else group["params"]
            params = [parameter for parameter in listed if parameter.grad is not None]
            settings = vars(self.args) | self.defaults | group
            for part, (override, alike) in enumerate(_batches.by_override(params, overrides)):
                if override:
                    check_settings(self.optimizer_name, settings | override)
                self._step_alike(alike, settings | override if override else settings, stream=(number << 8) + part)

    def _step_alike(self, params: list[Tensor], settings: dict[str, Any], stream: int) -> None:
        rule = rule_of(self.optimizer_name)
        tensors, grads = _batches.local_tensors(params, clipped=settings["max_unorm"] > 0)
        found = list(map(self.state.__getitem__, params))
        if not all(found):
            for state, tensor in zip(found, tensors, strict=True):
                if not state:
                    quantized = settings["optim_bits"] == 8 and tensor.numel() >= settings["min_8bit_size"]
                    clipped = settings["max_unorm"] > 0
                    state.update(states.new_state(tensor, rule, quantized, self.is_paged, clipped, self._maps))
        arguments = operator_arguments(rule, settings, stream)
        if stream not in self._packed:
            self._packed[stream] = PackedStates(params, found) if PackedStates.suit(tensors, found) else None
        if (packed := self._packed[stream]) and packed.hold(found):
            _batches.call_operator(arguments | {"packed": True}, tensors, grads, [found[0] | packed.flat])
        else:
            if packed and not packed.hold([self.state.get(parameter, {}) for parameter in packed.params]):
                self._packed[stream] = None  # or it would keep replaced state alive
            for members in _batches.by_maps(tensors, grads, found):
                _batches.call_operator(arguments, *members)
        if tensors is not params:
            torch.autograd.graph.increment_version(params)

    def state_dict(self) -> dict[str, Any]:
        def convert(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            return saved | {"state": {key: states.to_stored(state) for key, state in saved["state"].items()}}

        with self.register_state_dict_post_hook(convert, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        if not move_to_device:
            raise ValueError("move_to_device=False is not supported: state always goes to its parameter's device")
        with self.register_load_state_dict_pre_hook(type(self)._convert_loaded):
            super().load_state_dict(state_dict)

    def _convert_loaded(self: Any, saved: dict[str, Any]) -> dict[str, Any]:
        listed = [group.get("params") for group in saved["param_groups"]]
        if not all(isinstance(keys, list | tuple) for keys in listed):
            raise ValueError(f"each saved group must list its params, but they have {listed}")
        sizes = [[len(group["params"]) for group in groups] for groups in (saved["param_groups"], self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved groups have {sizes[0]} parameters, but this optimizer's have {sizes[1]}")
        pairs = list(zip(saved["param_groups"], self.param_groups, strict=True))
        groups = [
            {key: value for key, value in ours.items() if key in self.defaults} | theirs for theirs, ours in pairs
        ]
        for group in groups:
            check_settings(self.optimizer_name, vars(self.args) | group)

        rule = rule_of(self.optimizer_name)
        owners = {
            key: _batches.local(p)
            for theirs, ours in pairs
            for key, p in zip(theirs["params"], ours["params"], strict=True)
        }
        stored = {key: states.flattened(state) for key, state in saved["state"].items() if state and key in owners}
        for key, state in stored.items():
            try:
                states.check_stored(state, owners[key], rule)
            except ValueError as error:
                raise ValueError(f"the saved state does not fit parameter {key}: {error}") from None
        clipped = self.args.max_unorm > 0
        maps: states.Maps = {}
        loaded = {
            key: _Sealed(states.from_stored(state, owners[key], rule, self.is_paged, clipped, maps))
            for key, state in stored.items()
        }
        return {"state": loaded, "param_groups": groups}

    def __getstate__(self) -> dict[str, Any]:
        ours = ("args", "optimizer_name", "is_paged", "_has_duplicates")
        return super().__getstate__() | {name: getattr(self, name) for name in ours}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        opened = {
            key: state.state if isinstance(state, _Sealed) else state for key, state in attributes["state"].items()
        }
        super().__setstate__(attributes | {"state": defaultdict(dict, opened), "_packed": {}, "_maps": {}})


class Optimizer1State(Optimizer8bit):
    """The base of the optimizers that keep one tensor of state."""


class Optimizer2State(Optimizer8bit):
    """The base of the optimizers that keep two."""

    def __init__(
        self, *args: Any, alpha: float = 0.0, t_alpha: int | None = None, t_beta3: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, alpha=alpha, t_alpha=t_alpha, t_beta3=t_beta3, **kwargs)
