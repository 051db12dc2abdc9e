"""Teaches peft's adapters on parameters about quantized experts. Like internals.py, it leans on private names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import ModuleType
from typing import Any


def _get_param(wrapper: Any, experts: Any) -> Any:
    return experts.stand_in(wrapper.parameter_name)


@contextmanager
def _activate_lora(wrapper: Any, experts: Any, active_adapters: list[str]) -> Iterator[None]:
    terms = []
    for adapter in active_adapters:
        if adapter in wrapper.lora_A:
            down = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))
            up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
            terms.append((up, down, wrapper.scaling[adapter]))
    before = experts.adapters
    experts.adapters = before | {wrapper.parameter_name: terms}
    try:
        yield
    finally:
        experts.adapters = before


def _add_delta(wrapper: Any, experts: Any, adapter: str, sign: int, safe_merge: bool = False) -> None:
    name = wrapper.parameter_name
    dense = experts.dense(name).add_(wrapper.get_delta_weight(adapter).detach(), alpha=sign)
    if safe_merge and not dense.isfinite().all():
        raise ValueError(f"merging the adapter {adapter} would leave NaN or infinity in {name}")
    experts.requantize(name, dense)


def _merge(wrapper: Any, experts: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    from peft.tuners.tuners_utils import check_adapters_to_merge

    for adapter in check_adapters_to_merge(wrapper, adapter_names):
        if adapter in wrapper.lora_A:
            _add_delta(wrapper, experts, adapter, 1, safe_merge)
            wrapper.merged_adapters.append(adapter)


def _unmerge(wrapper: Any, experts: Any) -> None:
    while wrapper.merged_adapters:
        _add_delta(wrapper, experts, wrapper.merged_adapters.pop(), -1)


def adapt(layers: ModuleType) -> None:
    from bnb_ops.hf.experts import QuantizedExperts

    def either(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(theirs)
        def method(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            base = wrapper.get_base_layer()
            if isinstance(base, QuantizedExperts) and wrapper.parameter_name in base._weight_names:
                return ours(wrapper, base, *args, **kwargs)
            return theirs(wrapper, *args, **kwargs)

        return method

    methods: dict[str, Any] = {"get_param": _get_param, "_activate_lora": _activate_lora}
    for name, ours in (methods | {"merge": _merge, "unmerge": _unmerge}).items():
        setattr(layers.ParamWrapper, name, either(getattr(layers.ParamWrapper, name), ours))
