"""Loads mixtures as transformers 4 saved them, with each expert's matrices quantized apart."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from safetensors import safe_open
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.quantizers_utils import get_module_from_name

from bnb_ops.functional.four_bit import dequantize_4bit, stored_state
from bnb_ops.hf.loading import Quantize


def are_in(checkpoint_files: Sequence[str] | None) -> bool:
    def keys(path: str) -> list[str]:
        with safe_open(path, "pt") as tensors:
            return tensors.keys()

    paths = [path for path in checkpoint_files or () if str(path).endswith(".safetensors")]
    return any(re.search(r"experts\.\d+\.\w+\.(weight\.absmax|SCB)$", key) for path in paths for key in keys(path))


def _patterns(weight: str, statistics: Sequence[str]) -> dict[str, str]:
    prefix = weight.removesuffix("weight") if "SCB" in statistics else f"{weight}."
    return {key: prefix + key for key in statistics}


class _Restack(ConversionOps):
    """Decodes the experts, stacks them as the model does dense ones, and quantizes that to the same codes."""

    def __init__(self, hf_quantizer: Any, stacking: Any) -> None:
        self.hf_quantizer = hf_quantizer  # by which the loader knows not to cast our inputs
        self.stacking = stacking

    def _decoded(self, entries: dict[str, Any], weight: str, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        patterns = _patterns(weight, self.hf_quantizer.statistics)
        queues = {key: iter(entries[pattern]) for key, pattern in patterns.items() if pattern in entries}
        for data in entries[weight]:
            if data.is_floating_point() and data.shape[-1] > 1:  # an expert that was left dense
                yield data.to(dtype)
                continue
            statistics = {key: next(queue) for key, queue in queues.items()}
            if data.dtype == torch.int8:
                yield torch.ops.bnb.dequantize_int8(data, statistics["SCB"].float(), dtype)
            else:
                yield dequantize_4bit(data, stored_state(data, statistics, data.device)).to(dtype)

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        model, path, stacking = kwargs["model"], kwargs["full_layer_name"], self.stacking
        layer, name = get_module_from_name(model, path)
        tensors = {key: list(self._decoded(input_dict, key, layer.dense_dtype)) for key in stacking.source_patterns}
        kwargs |= {"source_patterns": stacking.source_patterns, "target_patterns": stacking.target_patterns}
        for operation in stacking.operations:
            tensors = operation.convert(tensors, **kwargs)
        (stack,) = tensors.values()
        getattr(layer, name).compress_statistics = False  # nesting the scales again would round them twice
        return Quantize().convert({path: stack}, model)


def restacking(conversion: Any, hf_quantizer: Any) -> WeightConverter:
    """From the model's own conversion, which stacks dense experts."""
    weights = conversion.source_patterns
    statistics = [pattern for weight in weights for pattern in _patterns(weight, hf_quantizer.statistics).values()]
    return WeightConverter([*statistics, *weights], conversion.target_patterns[0], [_Restack(hf_quantizer, conversion)])
