"""transformers' own bitsandbytes quantizers, with their traps cured and fused experts quantized."""

import warnings
from typing import Any

import torch
from transformers.core_model_loading import WeightConverter
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from transformers.quantizers.quantizers_utils import get_module_from_name, should_convert_module

from bnb_ops.hf import experts, separate_experts
from bnb_ops.hf.experts import QuantizedExperts
from bnb_ops.hf.loading import Deserialize, Quantize
from bnb_ops.nn import Int8Params, Linear4bit, Linear8bitLt, Params4bit
from bnb_ops.nn._layer import QuantizedLayer
from bnb_ops_switch import alias, internals

# In the model's config, since a quantization config drops the keys that it does not know.
MARK = "bnb_ops_quantized_experts"


def _quantized_experts(model: Any) -> list[QuantizedExperts]:
    return [module for module in model.modules() if isinstance(module, QuantizedExperts)]


def _last_two(path: str) -> str:
    return ".".join(path.split(".")[-2:])


class _Cures(HfQuantizer):
    is_compileable = True
    statistics: tuple[str, ...]  # the keys under a stack's name
    _stack_names: frozenset[str] = frozenset()
    _names_for_disk: frozenset[str] = frozenset()  # of the quantized weights, if any may be offloaded there
    _has_separate_experts = False

    def _convert_experts(self, module: torch.nn.Module) -> torch.dtype:
        """Returns the dtype of the stored codes."""
        raise NotImplementedError

    @staticmethod
    def get_modules_to_not_convert(model: Any, *args: Any, **kwargs: Any) -> list[str]:
        # A user's list replaces the default one, but a tied head shares a dense embedding whatever it says.
        tied = model.all_tied_weights_keys
        always = {name.removesuffix(".weight") for name in (*tied, *tied.values())}
        return sorted(always.union(HfQuantizer.get_modules_to_not_convert(model, *args, **kwargs)))

    def preprocess_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().preprocess_model(model, *args, **kwargs)
        dense = alias.options["dense_experts"] or self.quantization_config.llm_int8_has_fp16_weight
        stacks = {path: names for path, module in model.named_modules() if (names := internals.expert_stacks(module))}
        if stacks and self.pre_quantized:
            self._has_separate_experts = separate_experts.are_in(kwargs.get("checkpoint_files"))
        if self._has_separate_experts or (getattr(model.config, MARK, False) if self.pre_quantized else not dense):
            for path, names in stacks.items():
                if self._has_separate_experts or should_convert_module(path, self.modules_to_not_convert):
                    module = model.get_submodule(path)
                    storage = self._convert_experts(module)
                    self._stack_names |= {_last_two(f"{path}.{name}") for name in names}
                    setattr(model.config, MARK, True)
                    for name in names if self.pre_quantized else ():  # the loader casts codes to this dtype
                        getattr(module, name).data = getattr(module, name).data.to(storage)
        device_map = kwargs.get("device_map")
        if not self.pre_quantized and (not isinstance(device_map, dict) or "disk" in device_map.values()):
            layers = (path for path, module in model.named_modules() if isinstance(module, Linear4bit | Linear8bitLt))
            self._names_for_disk = self._stack_names | {f"{_last_two(path)}.weight" for path in layers}
        for parameter in model.parameters():
            if isinstance(parameter, Params4bit):
                parameter.scale_search = alias.options["scale_search"]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        layer, name = get_module_from_name(model, param_name)
        return isinstance(layer, QuantizedLayer) and name in layer._weight_names

    def get_quantize_ops(self) -> Quantize:
        return Quantize()

    def update_weight_conversions(self, *args: Any, **kwargs: Any) -> list[Any]:
        conversions = super().update_weight_conversions(*args, **kwargs)
        if not self.pre_quantized:
            # The loader writes an offloaded weight again only if it was converted. Otherwise it rereads the dense one.
            names = sorted(self._names_for_disk)
            return conversions + [WeightConverter(rf"\b{name}$", name, [Deserialize(self)]) for name in names]
        internals.replace_deserializers(conversions, Deserialize(self))
        stacks = sorted(self._stack_names)
        suffixes = [*(f".{key}$" for key in self.statistics), "$"]
        ours = [
            WeightConverter([rf"\b{name}{suffix}" for suffix in suffixes], name, [Deserialize(self)]) for name in stacks
        ]
        if self._has_separate_experts:
            stacking = [each for each in conversions if internals.fills_stack(each, tuple(stacks))]
            return [separate_experts.restacking(each, self) for each in stacking] + [
                c for c in conversions if c not in stacking
            ]
        return ours + conversions

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        internals.forget_conversions(model, Deserialize, tuple(self._stack_names))
        return super().postprocess_model(model, **kwargs)

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if _quantized_experts(model):
            warnings.warn(
                "This checkpoint's experts are quantized, so it needs bnb_ops: bitsandbytes cannot run it. "
                "For one that both can run, quantize after bnb_ops.hf.enable(dense_experts=True).",
                stacklevel=3,
            )
        return super().get_state_dict_and_metadata(model, *args, **kwargs)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for module in _quantized_experts(model):
            module.restore_dense_class(dtype or model.config.dtype)
        vars(model.config).pop(MARK, None)
        return super().dequantize(model, dtype=dtype)


class Quantizer4bit(_Cures, Bnb4BitHfQuantizer):
    statistics = (
        *("absmax", "quant_map", "nested_absmax", "nested_quant_map"),
        *("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"),
    )

    def _convert_experts(self, module: torch.nn.Module) -> torch.dtype:
        config = self.quantization_config
        weight = Params4bit(
            compress_statistics=config.bnb_4bit_use_double_quant,
            quant_type=config.bnb_4bit_quant_type,
            quant_storage=config.bnb_4bit_quant_storage,
        )
        experts.convert(module, experts.Experts4bit, weight, compute_dtype=config.bnb_4bit_compute_dtype)
        return weight.quant_storage


class Quantizer8bit(_Cures, Bnb8BitHfQuantizer):
    statistics = ("SCB", "weight_format")

    def _convert_experts(self, module: torch.nn.Module) -> torch.dtype:
        threshold = self.quantization_config.llm_int8_threshold
        experts.convert(module, experts.ExpertsInt8, Int8Params(), threshold=threshold)
        return torch.int8
