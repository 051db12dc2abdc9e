"""A group's settings: which are refused, and how the rest reach the operator."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from torch import Tensor

_NAMES = ("adam", "lamb", "ademamix", "lion", "momentum", "lars", "rmsprop", "adagrad")
_UNSUPPORTED = ("amsgrad", "centered", "lr_decay", "initial_accumulator_value", "maximize", "differentiable")


def refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value:
            raise ValueError(f"{name}={value} is not supported")


def _is_within(value: Any, low: float, high: float) -> bool:
    return isinstance(value, Real | Tensor) and bool(low <= value < high)  # type: ignore[operator]


def check_settings(name: str, settings: dict[str, Any]) -> None:
    if name not in _NAMES:
        raise ValueError(f"optimizer_name must be one of {_NAMES}, not {name!r}")
    refuse(**{key: settings.get(key) for key in _UNSUPPORTED})
    optional = [key for key in ("alpha", "t_alpha", "t_beta3") if settings.get(key) is not None]
    for key in ("lr", "eps", "weight_decay", "max_unorm", *optional):
        if not isinstance(value := settings[key], Tensor) and not _is_within(value, 0, math.inf):
            raise ValueError(f"{key} must be 0 or more, not {value!r}")
    betas, count = settings["betas"], 3 if name == "ademamix" else 2
    if not isinstance(betas, Collection) or len(betas) != count or not all(_is_within(beta, 0, 1) for beta in betas):
        raise ValueError(f"betas (or momentum, dampening or alpha) must be {count} numbers in [0, 1), not {betas}")
    seed, rounding = settings["seed"], settings["stochastic_rounding"]
    if not isinstance(seed, Integral) or rounding not in (False, True):
        raise ValueError(f"need an integer seed and stochastic_rounding True or False, not {seed!r} and {rounding!r}")
    if settings["optim_bits"] not in (8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, not {settings['optim_bits']}")
    if settings["max_unorm"] and name not in ("adam", "lamb", "momentum", "lars"):
        raise ValueError(f"max_unorm does not apply to {name}")


def operator_arguments(rule: str, settings: dict[str, Any], stream: int) -> dict[str, Any]:
    lr, betas = settings["lr"], settings["betas"]
    if rule in ("momentum", "rmsprop"):
        # A group written for torch.optim, or a scheduler, may use torch's names for these.
        first, second = ("momentum", "dampening") if rule == "momentum" else ("alpha", "momentum")
        betas = (settings.get(first, betas[0]), settings.get(second, betas[1]))
        if rule == "rmsprop":
            refuse(momentum=betas[1])
    rate = {"lr": 0.0, "lr_tensor": lr} if isinstance(lr, Tensor) else {"lr": lr}
    arguments = {"rule": rule, "betas": betas, "eps": settings["eps"], "weight_decay": settings["weight_decay"], **rate}
    # Each keyword costs the host time, so those that change nothing are left out.
    for key in ("max_unorm", "skip_zeros", "stochastic_rounding", "alpha", "t_alpha", "t_beta3", "nesterov"):
        if value := settings.get(key):
            arguments[key] = value
    if not settings.get("bias_correction", True):
        arguments["bias_correction"] = False
    if not settings.get("adam_w_mode", True):
        arguments["coupled"] = True
    if settings["stochastic_rounding"]:
        arguments["seed"] = (settings["seed"] * 65537 + stream) % 2**63
    return arguments


def known(rounding: dict[str, Any]) -> dict[str, Any]:
    """The keywords that every optimizer takes besides bitsandbytes' own."""
    if unknown := rounding.keys() - {"stochastic_rounding", "seed"}:
        raise TypeError(f"unexpected arguments {sorted(unknown)}")
    return rounding


def momentum_betas(momentum: float, dampening: float, nesterov: bool) -> tuple[float, float]:
    if momentum == 0:
        raise ValueError("momentum=0 keeps no state, so there is nothing to save: use torch.optim.SGD")
    if nesterov and dampening:
        raise ValueError("nesterov needs dampening=0")
    return momentum, dampening
