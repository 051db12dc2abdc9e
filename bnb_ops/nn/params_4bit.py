"""The parameter that holds a 4-bit weight."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from bnb_ops.functional.four_bit import DEFAULT_BLOCKSIZE, quantize_4bit, stored_state
from bnb_ops.functional.quant_state import QuantState
from bnb_ops.nn._parameter import QuantizedParameter


class Params4bit(QuantizedParameter):
    """Dense until the first `.to()` that names a real device, the CPU included; packed bytes from then on."""

    quant_state: QuantState | None
    blocksize: int
    compress_statistics: bool
    quant_type: str
    quant_storage: torch.dtype
    module: Any
    bnb_quantized: bool
    scale_search: bool = False

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = False,
        quant_state: QuantState | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        module: torch.nn.Module | None = None,
        bnb_quantized: bool = False,
        scale_search: bool = False,
        **kwargs: Any,  # whatever other libraries left in an old parameter's __dict__
    ) -> "Params4bit":
        self = Tensor._make_subclass(cls, torch.empty(0) if data is None else data, requires_grad)
        self.quant_state = quant_state
        self.blocksize = DEFAULT_BLOCKSIZE if blocksize is None else blocksize
        self.compress_statistics = compress_statistics
        self.quant_type = quant_type
        self.quant_storage = self.dtype if bnb_quantized else quant_storage
        self.scale_search = scale_search
        self.bnb_quantized = bnb_quantized
        self.belong_to(module)
        return self

    @classmethod
    def from_prequantized(
        cls,
        data: Tensor,
        quantized_stats: Mapping[str, Any],
        requires_grad: bool = False,
        device: torch.device | str | int = "cuda",
        module: torch.nn.Module | None = None,
        **kwargs: Any,
    ) -> "Params4bit":
        """Builds one from a checkpoint's `weight` and the entries that `QuantState.as_dict` wrote beside it."""
        state = stored_state(data, quantized_stats, device)
        self = cls(
            data.to(device),
            requires_grad,
            state,
            state.blocksize,
            state.nested,
            state.quant_type,
            data.dtype,
            module,
            True,
        )
        self._tell_module()
        return self

    def belong_to(self, module: torch.nn.Module | None) -> None:
        # Weak, or a deleted model would keep its memory until the next garbage collection.
        self.module = module if module is None or type(module) in weakref.ProxyTypes else weakref.proxy(module)

    def holds_codes(self) -> bool:
        return self.bnb_quantized or self.dtype == torch.uint8

    def _quantize(self, device: torch.device) -> None:
        packed, self.quant_state = quantize_4bit(
            self.data.to(device),
            blocksize=self.blocksize,
            compress_statistics=self.compress_statistics,
            quant_type=self.quant_type,
            quant_storage=self.quant_storage,
            scale_search=self.scale_search,
        )
        self.requires_grad_(False).data = packed
        self.bnb_quantized = True
        self._tell_module()

    def _tell_module(self) -> None:
        if self.module is not None:
            with suppress(ReferenceError):
                self.module.quant_state, self.module.quant_storage = self.quant_state, self.dtype

    def _portable_attributes(self) -> dict[str, Any]:
        return self.__dict__ | {"module": None}

    # FSDP resolves the checkpoint's keys, such as `weight.absmax`, as attributes.
    absmax = property(attrgetter("quant_state.absmax"))
    quant_map = property(attrgetter("quant_state.code"))
    nested_absmax = property(attrgetter("quant_state.state2.absmax"))
    nested_quant_map = property(attrgetter("quant_state.state2.code"))
