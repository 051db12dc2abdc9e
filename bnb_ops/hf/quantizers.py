"""transformers' own bitsandbytes quantizers, with their traps cured."""

from typing import Any

from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

from bnb_ops.nn import Params4bit
from bnb_ops_switch import internals


class _Cures(HfQuantizer):
    @property
    def is_compileable(self) -> bool:
        return True

    @staticmethod
    def get_modules_to_not_convert(model: Any, *args: Any, **kwargs: Any) -> list[str]:
        # A user's list replaces the default one, but a tied head shares a dense embedding whatever it says.
        tied = model.all_tied_weights_keys
        always = {name.removesuffix(".weight") for name in (*tied, *tied.values())}
        return sorted(always.union(HfQuantizer.get_modules_to_not_convert(model, *args, **kwargs)))

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        internals.forget_deserializers(model)
        return super().postprocess_model(model, **kwargs)


class Quantizer4bit(_Cures, Bnb4BitHfQuantizer):
    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        # The offload index of such a layer points at the dense checkpoint, not at its packed bytes.
        if "disk" in getattr(model, "hf_device_map", {}).values():
            for name, parameter in model.named_parameters():
                if isinstance(parameter, Params4bit) and parameter.is_meta and not self.pre_quantized:
                    raise ValueError(
                        f"{name} cannot be quantized and offloaded to disk in one load. "
                        "Load the model on the CPU, save it in 4 bits, and offload that checkpoint"
                    )
        return super().postprocess_model(model, **kwargs)


class Quantizer8bit(_Cures, Bnb8BitHfQuantizer):
    pass
