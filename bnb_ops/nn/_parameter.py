"""What quantized parameters share: they quantize when they are first sent to a device, and survive copying."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Self = TypeVar("Self", bound="QuantizedParameter")


class QuantizedParameter(torch.nn.Parameter):
    """Hugging Face's libraries rebuild one as `cls(data, **old.__dict__)`, so its attributes are its arguments."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("quant_state", "SCB"):
            _mark_static(value)

    def holds_codes(self) -> bool:
        raise NotImplementedError

    def _quantize(self, device: torch.device) -> None:
        raise NotImplementedError

    @staticmethod
    def statistics_on(attributes: dict[str, Any], device: torch.device) -> dict[str, Any]:
        """Those of a parameter's attributes that change with the device."""
        state, absmax = attributes.get("quant_state"), attributes.get("SCB")
        if state is not None:
            return {"quant_state": state.moved(device)}
        return {} if absmax is None or absmax.is_meta else {"SCB": absmax.to(device)}

    def like(self: Self, dense: Tensor) -> Self:
        """A parameter with the same settings, which is yet to be quantized."""
        fresh: dict[str, Any] = {"bnb_quantized": False, "quant_state": None, "module": None, "SCB": None}
        return type(self)(dense, False, **self.__dict__ | fresh)

    def _portable_attributes(self) -> dict[str, Any]:
        return self.__dict__

    def with_data(self: Self, data: Tensor) -> Self:
        # Statistics stay off `meta`: an offloaded layer gets its bytes back later, but nothing else.
        moved = {} if data.is_meta else self.statistics_on(self.__dict__, data.device)
        return _rebuild(type(self), data, self.requires_grad, self.__dict__ | moved)

    def to(self: Self, *args: Any, **kwargs: Any) -> Self:
        device, _, non_blocking, _ = torch._C._nn._parse_to(*args, **{k: v for k, v in kwargs.items() if k != "copy"})
        if self.holds_codes():  # which a cast would read as numbers
            return self.with_data(self.data.to(device, non_blocking=non_blocking, copy=kwargs.get("copy", False)))
        if device is None or device.type == "meta" or self.is_meta or not self._wants_quantizing():
            return self.with_data(self.data.to(*args, **kwargs))
        self._quantize(device)
        return self

    def _wants_quantizing(self) -> bool:
        return True

    def cpu(self: Self) -> Self:  # type: ignore[override]
        return self.to("cpu")

    def cuda(self: Self, device: torch.device | int | str | None = None, non_blocking: bool = False) -> Self:  # type: ignore[override]
        target = torch.device("cuda", device) if isinstance(device, int) else device or "cuda"
        return self.to(target, non_blocking=non_blocking)

    def converted(self: Self, convert: Callable[[Tensor], Tensor]) -> Self:
        """Applies one of `nn.Module`'s conversions, in place where torch allows, so that references stay valid."""
        with torch.no_grad():
            if self.holds_codes():
                codes = self.data.reshape(-1).view(torch.uint8)  # casts skip integers, all but `Module.type`
                moved = convert(codes)
                moved = moved if moved.dtype == torch.uint8 else codes.to(moved.device)
                data = moved.view(self.dtype).view(self.shape)
            else:
                data = convert(self).data
        return self.replaced_by(self.with_data(data))

    def replaced_by(self: Self, other: Self) -> Self:
        if not torch._has_compatible_shallow_copy_type(self, other):
            return other
        self.requires_grad_(False)
        self.data = other.data
        self.__dict__.update(other.__dict__)
        return self.requires_grad_(other.requires_grad)  # type: ignore[return-value]

    def module_load(self: Self, other: Tensor, assign: bool = False) -> Self:
        """What torch swaps in, under `set_swap_module_params_on_conversion`. By default it would be a plain tensor."""
        return self.with_data(self.data.module_load(other, assign))

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        attributes = copy.deepcopy(self._portable_attributes(), memo)
        memo[id(self)] = _rebuild(type(self), self.data.clone(), self.requires_grad, attributes)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.data, self.requires_grad, self._portable_attributes())


def _mark_static(statistics: Any) -> None:
    """torch.compile's CUDA graphs copy every input before each replay, but for parameters and these."""
    if isinstance(statistics, Tensor):
        # What `mark_static_address` does, without the second that importing Dynamo takes.
        vars(statistics)["_dynamo_static_input_type"] = "unguarded"
    elif statistics is not None:
        for part in vars(statistics).values():
            if isinstance(part, Tensor | type(statistics)):
                _mark_static(part)


def _rebuild(cls: type[Self], data: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> Self:
    parameter = Tensor._make_subclass(cls, data, requires_grad)
    parameter.__dict__.update(attributes)
    _mark_static(attributes.get("quant_state", attributes.get("SCB")))
    return parameter
