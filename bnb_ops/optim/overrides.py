"""Settings for single parameters, which win over their group's in any optimizer."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

SETTINGS = {"lr", "betas", "eps", "weight_decay", "alpha", "t_alpha", "t_beta3", "stochastic_rounding"}
SETTINGS |= {"optim_bits", "min_8bit_size", "max_unorm", "skip_zeros"}


def _checked(config: dict[str, Any]) -> dict[str, Any]:
    if unknown := config.keys() - SETTINGS:
        raise ValueError(f"cannot override {sorted(unknown)}, only {sorted(SETTINGS)}")
    return dict(config)


class GlobalOptimManager:
    """Overrides belong to the parameter or module itself, and end with it."""

    _instance: "GlobalOptimManager | None" = None

    def __init__(self) -> None:
        self.initialize()

    @classmethod
    def get_instance(cls) -> "GlobalOptimManager":
        cls._instance = cls._instance or cls()
        return cls._instance

    def initialize(self) -> None:
        """Forgets every override."""
        self._by_parameter = WeakIdKeyDictionary()
        self._by_module: WeakKeyDictionary[torch.nn.Module, dict[str, dict[str, Any]]] = WeakKeyDictionary()

    def register_parameters(self, params: Iterable[Any]) -> None:
        """bitsandbytes needs this call before `override_config`. Here there is nothing to prepare."""

    def override_config(
        self,
        parameters: torch.Tensor | Iterable[torch.Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: dict[str, Any] | None = None,
    ) -> None:
        config = _checked((key_value_dict or {}) | ({} if key is None else {key: value}))
        for parameter in [parameters] if isinstance(parameters, torch.Tensor) else parameters:
            self._by_parameter.setdefault(parameter, {}).update(config)

    def register_module_override(self, module: torch.nn.Module, param_name: str, config: dict[str, Any]) -> None:
        """Applies to whichever parameter the module has under that name at each step."""
        self._by_module.setdefault(module, {}).setdefault(param_name, {}).update(_checked(config))

    def by_id(self) -> dict[int, dict[str, Any]]:
        if not self._by_module and not self._by_parameter:  # iterating over them is slow even then
            return {}
        found = {
            id(getattr(module, name, None)): config
            for module, configs in self._by_module.items()
            for name, config in configs.items()
        }
        for parameter, config in self._by_parameter.items():
            found[id(parameter)] = found.get(id(parameter), {}) | config
        return found
