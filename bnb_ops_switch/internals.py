"""Everything that leans on other libraries' private names. tests/test_hf_*.py runs it against them."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from bnb_ops_switch import peft_experts

_CACHED_CHECKS = {
    "transformers.utils.import_utils": ["is_bitsandbytes_available"],
    "peft.import_utils": ["is_bnb_available", "is_bnb_4bit_available"],
}
# These import the library only if it was there when they were first imported.
_CONDITIONAL_IMPORTERS = (
    "transformers.integrations.bitsandbytes",
    "diffusers.quantizers.bitsandbytes.utils",
    "trl.generation.vllm_generation",
)
_LIBRARIES = ("transformers", "accelerate", "peft", "diffusers", "trl")


def forget_earlier_answers(alias: str, version: str) -> None:
    """Corrects what libraries that are already imported have concluded about bitsandbytes."""
    for name, checks in _CACHED_CHECKS.items():
        for check in checks if name in sys.modules else ():
            getattr(sys.modules[name], check).cache_clear()
    if utilities := sys.modules.get("diffusers.utils.import_utils"):
        vars(utilities).update(_bitsandbytes_available=True, _bitsandbytes_version=version)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in _LIBRARIES:
            continue
        held = vars(module).get("bnb")
        if name in _CONDITIONAL_IMPORTERS or (isinstance(held, ModuleType) and held.__name__ == alias):
            vars(module)["bnb"] = importlib.import_module(alias)


def _quantizer(name: str, *args: Any, **kwargs: Any) -> Any:
    # Imported late: that module needs transformers' quantizers, and may be what is importing them.
    return getattr(importlib.import_module("bnb_ops.hf.quantizers"), name)(*args, **kwargs)


def _install_quantizers(auto: ModuleType) -> None:
    auto.AUTO_QUANTIZER_MAPPING["bitsandbytes_4bit"] = partial(_quantizer, "Quantizer4bit")
    auto.AUTO_QUANTIZER_MAPPING["bitsandbytes_8bit"] = partial(_quantizer, "Quantizer8bit")


# Each runs on its module as soon as that is imported.
ADAPTERS: dict[str, Callable[[ModuleType], None]] = {
    "transformers.quantizers.auto": _install_quantizers,
    "peft.tuners.lora.layer": peft_experts.adapt,
}


def mark_initialized(*modules_and_weights: Any) -> None:
    """Or transformers would draw random values for them."""
    for loaded in modules_and_weights:
        loaded._is_hf_initialized = True


def _starts_with(conversion: Any, operation: Any) -> bool:
    return isinstance(getattr(conversion, "operations", [None])[0], operation)


def replace_deserializers(conversions: list[Any], ours: Any) -> None:
    from transformers.integrations.bitsandbytes import Bnb4bitDeserialize, Bnb8bitDeserialize

    for conversion in conversions:
        if _starts_with(conversion, Bnb4bitDeserialize | Bnb8bitDeserialize):
            conversion.operations = [ours]


def fills_stack(conversion: Any, stacks: tuple[str, ...]) -> bool:
    return hasattr(conversion, "operations") and conversion.target_patterns[0].endswith(stacks)


def forget_conversions(model: Any, deserializer: type, stacks: tuple[str, ...]) -> None:
    """Saving reverses each conversion that loading made. Layers save themselves, and packed stacks cannot be split."""

    def reversible(conversion: Any) -> bool:
        return not _starts_with(conversion, deserializer) and not fills_stack(conversion, stacks)

    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = list(filter(reversible, conversions))


def expert_stacks(module: Any) -> tuple[str, ...]:
    """The names of the two stacks of a module that `use_experts_implementation` decorates; otherwise none."""
    if not all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate")):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return names if all(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in names) else ()


def activate_experts(experts: Any, widened: Any) -> Any:
    return experts._apply_gate(widened) if experts.has_gate else experts.act_fn(widened)


def norm_experts(experts: Any, results: Any, routes: Any) -> Any:
    if not getattr(experts, "has_post_expert_norm", False):
        return results
    return experts._apply_post_expert_norm(results.flatten(0, 1), routes.flatten()).view(results.shape)
