"""The steps by which transformers' loader fills quantized layers."""

from typing import Any

from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import get_module_from_name

from bnb_ops.hf.experts import QuantizedExperts
from bnb_ops.nn._layer import QuantizedLayer
from bnb_ops_switch import internals


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) else value


def _announce(layer: QuantizedLayer, name: str, weight: Any) -> Any:
    # The loader never hands over a weight that it offloads to disk, and stores only its codes.
    setattr(layer, name, weight.to("meta"))
    internals.mark_initialized(layer, getattr(layer, name))
    return weight


class Quantize(ConversionOps):
    def convert(self, input_dict: dict[str, Any], model: Any = None, **kwargs: Any) -> dict[str, Any]:
        weights = {}
        for path, value in input_dict.items():
            layer, name = get_module_from_name(model, path)
            dense = _first(value)
            if isinstance(layer, QuantizedExperts):
                dense = layer.reoriented(dense)
            elif issubclass(getattr(layer, "source_cls", object), Conv1D):
                dense = dense.t()
            if dense.shape != (placeholder := getattr(layer, name)).shape:
                raise ValueError(f"{path} has shape {list(dense.shape)}, but the model's is {list(placeholder.shape)}")
            weights[path] = _announce(layer, name, placeholder.like(dense).to(dense.device))
        return weights


class Deserialize(ConversionOps):
    """Joins a weight with its statistics. One that has none passes as it is."""

    def __init__(self, hf_quantizer: Any) -> None:
        self.hf_quantizer = hf_quantizer  # by which the loader knows not to cast our inputs

    def __deepcopy__(self, memo: dict[int, Any]) -> "Deserialize":
        return self  # the loader copies its steps for each weight, and would copy the quantizer with this one

    def convert(
        self, input_dict: dict[str, Any], model: Any = None, full_layer_name: str = "", **kwargs: Any
    ) -> dict[str, Any]:
        layer, name = get_module_from_name(model, full_layer_name)
        # The keys are patterns, in which the layer's own name may come before the entry's.
        entries = {key[max(key.rfind(name), 0) :].removesuffix("$"): _first(value) for key, value in input_dict.items()}
        if (
            not isinstance(layer, QuantizedLayer)
            or name not in layer._weight_names
            or not self.hf_quantizer.pre_quantized
        ):
            return {full_layer_name: next(iter(entries.values()))}
        if name not in entries:
            raise ValueError(f"the checkpoint has the statistics of {full_layer_name}, but not its codes")
        data = entries.pop(name)
        weight = layer._restored(name, data, entries, data.device, clone=False).to(data.device)
        return {full_layer_name: _announce(layer, name, weight)}
