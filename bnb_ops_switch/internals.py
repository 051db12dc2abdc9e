"""Everything that leans on other libraries' private names. tests/test_hf_*.py runs it against them."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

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


def _install_quantizers(auto: ModuleType) -> None:
    from bnb_ops.hf import quantizers

    auto.AUTO_QUANTIZER_MAPPING["bitsandbytes_4bit"] = quantizers.Quantizer4bit
    auto.AUTO_QUANTIZER_MAPPING["bitsandbytes_8bit"] = quantizers.Quantizer8bit


# Each runs on its module as soon as that is imported.
ADAPTERS: dict[str, Callable[[ModuleType], None]] = {"transformers.quantizers.auto": _install_quantizers}


def forget_deserializers(model: Any) -> None:
    """Saving reverses each conversion that loading made, and ours has no reverse: the layers save themselves."""
    from transformers.integrations.bitsandbytes import Bnb4bitDeserialize, Bnb8bitDeserialize

    def deserializes(conversion: Any) -> bool:
        operations = getattr(conversion, "operations", ())
        return any(isinstance(step, Bnb4bitDeserialize | Bnb8bitDeserialize) for step in operations)

    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [conversion for conversion in conversions if not deserializes(conversion)]
