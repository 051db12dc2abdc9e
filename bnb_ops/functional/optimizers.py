"""One update of one parameter, and tensors that can be paged."""

from typing import Any

import torch
from torch import Tensor

# LAMB and LARS are these two with `max_unorm`.
_RULES = {"lamb": "adam", "lars": "momentum"}
_USUAL = {"alpha": 0, "grad_scale": 1, "max_unorm": 0, "skip_zeros": False}
_step = torch.ops.bnb.optimizer_step.default


def rule_of(optimizer_name: str) -> str:
    return _RULES.get(optimizer_name, optimizer_name)


def _update(
    name: str,
    g: Tensor,
    p: Tensor,
    states: list[Any],
    step: int,
    lr: float,
    betas: list[float],
    eps: float,
    weight_decay: float,
    **more: Any,
) -> None:
    if step < 1:
        raise ValueError(f"step counts from 1, so it cannot be {step}")
    *tensors, map1, map2 = states
    lists = [() if tensor is None else (tensor,) for tensor in tensors]
    betas = betas if name == "ademamix" else betas[:2]
    # Each keyword costs the host time, so those that change nothing are left out.
    more = {key: value for key, value in more.items() if value != _USUAL[key]}
    _step((p,), (g,), (), *lists, map1, map2, rule_of(name), lr, betas, eps, weight_decay, step=step, **more)


def optimizer_update_32bit(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    beta1: float,
    eps: float,
    step: int,
    lr: float,
    state2: Tensor | None = None,
    beta2: float = 0.0,
    beta3: float = 0.0,
    alpha: float = 0.0,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    unorm_vec: Tensor | None = None,
    max_unorm: float = 0.0,
    skip_zeros: bool = False,
) -> None:
    """Updates `p` and its float32 state in place. `unorm_vec` is scratch that bitsandbytes needs and we do not."""
    states = [state1, state2, None, None, None, None]
    more = {"alpha": alpha, "grad_scale": gnorm_scale, "max_unorm": max_unorm, "skip_zeros": skip_zeros}
    _update(optimizer_name, g, p, states, step, lr, [beta1, beta2, beta3], eps, weight_decay, **more)


def optimizer_update_8bit_blockwise(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    step: int,
    lr: float,
    qmap1: Tensor,
    qmap2: Tensor | None,
    absmax1: Tensor,
    absmax2: Tensor | None,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    skip_zeros: bool = False,
) -> None:
    """Updates `p` and its 8-bit state in place."""
    states = [state1, state2, absmax1, absmax2, qmap1, qmap2]
    more = {"alpha": alpha, "grad_scale": gnorm_scale, "skip_zeros": skip_zeros}
    _update(optimizer_name, g, p, states, step, lr, [beta1, beta2, beta3], eps, weight_decay, **more)


def get_paged(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cuda:0") -> Tensor:
    """Zeros on `device`, which the driver may move to the host when the GPU is full."""
    tensor = torch.ops.bnb.new_paged_zeros.default(torch.empty(0, device=device), shape, dtype)
    tensor.is_paged = tensor.is_cuda
    return tensor


def prefetch_tensor(A: Tensor, to_cpu: bool = False) -> None:
    """Starts moving a paged tensor, on the current stream. Any other tensor stays where it is."""
    torch.ops.bnb.prefetch.default(A, to_cpu)


class GlobalPageManager:
    """A list of paged tensors that a program can prefetch together."""

    _instance: "GlobalPageManager | None" = None

    def __init__(self) -> None:
        self.paged_tensors: list[Tensor] = []

    @classmethod
    def get_instance(cls) -> "GlobalPageManager":
        cls._instance = cls._instance or cls()
        return cls._instance

    def prefetch_all(self, to_cpu: bool = False) -> None:
        for tensor in self.paged_tensors:
            prefetch_tensor(tensor, to_cpu)
