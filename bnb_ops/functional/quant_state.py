"""What it takes to decode a quantized tensor, and how that is stored in a checkpoint."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bnb_ops import _runtime
from bnb_ops.utils import pack_dict_to_tensor, unpack_tensor_to_dict

NESTED_BLOCKSIZE_4BIT: int = _runtime.nested_blocksize_4bit
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_PACKED_KEY = "quant_state.bitsandbytes__"


class QuantState:
    """Scales and settings. If `nested`, `absmax` holds 8-bit codes, which `state2` and `offset` decode."""

    valid_quant_types = ("fp4", "nf4")

    def __init__(
        self,
        absmax: Tensor,
        shape: Any = None,
        code: Any = None,
        blocksize: Any = None,
        quant_type: Any = None,
        dtype: Any = None,
        offset: Any = None,
        state2: "QuantState | None" = None,
    ) -> None:
        self.absmax = absmax
        self.shape = shape
        self.code = code
        self.blocksize = blocksize
        self.quant_type = quant_type
        self.dtype = dtype
        if offset is not None and not isinstance(offset, Tensor):
            offset = torch.tensor(offset, dtype=torch.float32, device=absmax.device)
        self.offset = offset
        self.state2 = state2

    @property
    def nested(self) -> bool:
        return self.state2 is not None

    def nested_arguments(self, nested_blocksize: int) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The operators' `nested_absmax`, `nested_map` and `offset`. Each format fixes the inner block size."""
        inner = self.state2
        if inner is None:
            return None, None, None
        if inner.blocksize != nested_blocksize:
            raise ValueError(f"nested scales must be in blocks of {nested_blocksize}, not {inner.blocksize}")
        return inner.absmax, inner.code, self.offset

    def to(self, device: torch.device | str | int) -> None:
        """Moves the tensors, in place."""
        self.__dict__ = self.moved(device).__dict__

    def moved(self, device: torch.device | str | int, *, clone: bool = False) -> "QuantState":
        result = copy.copy(self)
        for name in ("absmax", "code", "offset"):
            if (tensor := getattr(self, name)) is not None:
                setattr(result, name, tensor.to(device, copy=clone))
        if self.state2 is not None:
            result.state2 = self.state2.moved(device, clone=clone)
        return result

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        """With `packed`, all values are tensors, under the names that follow `weight.` in a checkpoint."""
        # The maps are cloned because layers share them, which safetensors refuses.
        fields = {
            "quant_type": self.quant_type,
            "absmax": self.absmax,
            "blocksize": self.blocksize,
            "quant_map": self.code.clone(),
            "dtype": str(self.dtype).removeprefix("torch."),
            "shape": None if self.shape is None else tuple(self.shape),
        }
        if self.state2 is not None:
            fields |= {
                "nested_absmax": self.state2.absmax,
                "nested_blocksize": self.state2.blocksize,
                "nested_quant_map": self.state2.code.clone(),
                "nested_dtype": str(self.state2.dtype).removeprefix("torch."),
                "nested_offset": self.offset.item(),
            }
        if not packed or self.quant_type is None:
            return fields
        tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
        settings = {name: value for name, value in fields.items() if name not in tensors}
        return {**tensors, _PACKED_KEY + self.quant_type: pack_dict_to_tensor(settings)}

    @classmethod
    def from_dict(cls, qs_dict: Mapping[str, Any], device: torch.device | str | int) -> "QuantState":
        """The reverse of `as_dict`, packed or not. Keys may carry a prefix."""
        fields = _Fields(qs_dict)
        inner = offset = None
        if "nested_absmax" in fields.values:
            inner = cls(
                fields.floats("nested_absmax", device),
                code=fields.floats("nested_quant_map", device),
                blocksize=fields.get("nested_blocksize", int),
                dtype=fields.dtype("nested_dtype"),
            )
            offset = fields.get("nested_offset", int | float)
        return cls(
            fields.floats("absmax", device) if inner is None else fields.get("absmax", Tensor).to(device),
            shape=fields.shape(),
            code=fields.floats("quant_map", device),
            blocksize=fields.get("blocksize", int),
            quant_type=fields.get("quant_type", str | None),
            dtype=fields.dtype("dtype"),
            offset=offset,
            state2=inner,
        )

    def __getitem__(self, index: int) -> Any:
        nesting = [self.offset, self.state2] if self.nested else None
        return [self.absmax, self.shape, self.dtype, self.blocksize, nesting, self.quant_type][index]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantState):
            return NotImplemented
        names = ("absmax", "shape", "code", "blocksize", "quant_type", "dtype", "offset", "state2")
        return all(_same(getattr(self, name), getattr(other, name)) for name in names)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.equal(a, b.to(a.device))
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b


def state_of(
    absmax: Tensor, nesting: list[Tensor], nested_map: Tensor | None, nested_blocksize: int, **settings: Any
) -> QuantState:
    """Wraps the scales that a quantizing operator returned."""
    nested_absmax, offset = nesting
    if nested_map is None:
        return QuantState(absmax, **settings)
    inner = QuantState(nested_absmax, code=nested_map, blocksize=nested_blocksize, dtype=torch.float32)
    return QuantState(absmax, offset=offset, state2=inner, **settings)


class _Fields:
    """A stored state's entries. They come from a file, so each is checked as it is read."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        for key, value in stored.items():
            if _PACKED_KEY in key:
                self.values |= unpack_tensor_to_dict(value)
            else:
                self.values[key.rpartition(".")[2]] = value

    def get(self, name: str, kind: Any) -> Any:
        if name not in self.values:
            raise ValueError(f"the quantization state has no {name!r}, only {sorted(self.values)}")
        if not isinstance(value := self.values[name], kind):
            raise ValueError(f"the quantization state's {name!r} cannot be a {type(value).__name__}")
        return value

    def floats(self, name: str, device: torch.device | str | int) -> Tensor:
        tensor = self.get(name, Tensor)
        if not tensor.is_floating_point():
            raise ValueError(f"the quantization state's {name!r} must hold floats, not {tensor.dtype}")
        return tensor.to(device, torch.float32)

    def dtype(self, name: str) -> torch.dtype:
        if (dtype := self.get(name, str)) not in _DTYPES:
            raise ValueError(f"the quantization state's {name!r} must be one of {list(_DTYPES)}, not {dtype!r}")
        return _DTYPES[dtype]

    def shape(self) -> torch.Size | None:
        if (sizes := self.get("shape", list | tuple | None)) is None:
            return None
        if not all(isinstance(size, int) and 0 <= size < 2**63 for size in sizes):
            raise ValueError(f"the quantization state's shape cannot be {sizes}")
        return torch.Size(sizes)
