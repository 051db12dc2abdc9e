"""Small helpers with bitsandbytes' names."""

import json
from collections.abc import Callable, Collection
from typing import Any

import torch


def pack_dict_to_tensor(source_dict: dict[str, Any]) -> torch.Tensor:
    """JSON as uint8, so that safetensors can hold it."""
    return torch.tensor(list(json.dumps(source_dict).encode()), dtype=torch.uint8, device="cpu")


def unpack_tensor_to_dict(tensor_data: torch.Tensor) -> dict[str, Any]:
    if tensor_data.dtype != torch.uint8 or tensor_data.dim() != 1:
        raise ValueError(f"packed JSON must be 1-D uint8, not {tensor_data.dtype} {list(tensor_data.shape)}")
    try:
        unpacked = json.loads(bytes(tensor_data.tolist()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the packed JSON is damaged: {error}") from error
    if not isinstance(unpacked, dict):
        raise ValueError(f"the packed JSON is a {type(unpacked).__name__}, not an object")
    return unpacked


def replace_linear(
    model: torch.nn.Module,
    linear_replacement: Callable[[int, int, bool], torch.nn.Module],
    skip_modules: Collection[str] = ("lm_head",),
    copy_weights: bool = False,
    post_processing_function: str | None = None,
) -> torch.nn.Module:
    """Swaps each `nn.Linear` whose own name is not skipped. The last argument names a method of the new layers."""
    for name, child in model.named_children():
        replace_linear(child, linear_replacement, skip_modules, copy_weights, post_processing_function)
        if isinstance(child, torch.nn.Linear) and name not in skip_modules:
            layer = linear_replacement(child.in_features, child.out_features, child.bias is not None)
            if copy_weights:
                layer.load_state_dict(child.state_dict(), assign=True)
            if post_processing_function:
                getattr(layer, post_processing_function)()
            setattr(model, name, layer)
    return model


def unwrap_weights(model: torch.nn.Module) -> torch.nn.Module:
    """Makes quantized weights plain Parameters, in place, as AOTInductor needs. Their layers keep the scales."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if hasattr(weight, "holds_codes") and weight.holds_codes():
                setattr(module, name, torch.nn.Parameter(weight.data, requires_grad=False))
    return model


def find_outlier_dims(
    weight: torch.Tensor, reduction_dim: int = 0, zscore: float = 4.0, topk: int | None = None, rdm: bool = False
) -> torch.Tensor:
    """The features whose spread is `zscore` deviations above the others', or the `topk` widest, or `topk` at random."""
    if rdm:
        if topk is None:
            raise ValueError("rdm=True needs topk, the number of features to draw")
        return torch.randint(weight.shape[1], (topk,), device=weight.device)
    spread = weight.std(reduction_dim)
    if topk is not None:
        return spread.topk(topk, dim=0).indices
    return (spread - spread.mean() > zscore * spread.std()).nonzero()[:, 0]


def sync_gpu(t: torch.Tensor) -> None:
    if t.device.type != "cpu":
        torch.accelerator.synchronize(t.device)
