"""Small helpers with bitsandbytes' names."""

import json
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
