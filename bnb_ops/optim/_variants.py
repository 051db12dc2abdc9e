"""Lets `class AdamW8bit(AdamW, optim_bits=8)` stand for a constructor with that argument fixed."""

import inspect
from typing import Any


class OptimizerType(type):
    """A fixed argument leaves the signature, unless it is in `keeps`, as it is for some of bitsandbytes' classes."""

    def __new__(
        cls,
        name: str,
        bases: tuple[type, ...],
        body: dict[str, Any],
        keeps: tuple[str, ...] = (),
        defaults: dict[str, Any] | None = None,
        **fixed: Any,
    ) -> type:
        if fixed or defaults:
            body["__init__"] = _constructor(bases[0].__init__, fixed, keeps, defaults or {})  # type: ignore[misc]
        return super().__new__(cls, name, bases, body)

    def __repr__(cls) -> str:
        # transformers' Trainer gives embeddings 32-bit state only if it finds that word here.
        return f"<class '{cls.__module__}.{cls.__qualname__}', in place of bitsandbytes'>"


def _constructor(inherited: Any, fixed: dict[str, Any], keeps: tuple[str, ...], defaults: dict[str, Any]) -> Any:
    whole = inspect.signature(inherited)
    kept = (p for name, p in whole.parameters.items() if name not in fixed or name in keeps)
    signature = whole.replace(parameters=[p.replace(default=defaults.get(p.name, p.default)) for p in kept])

    def construct(*args: Any, **kwargs: Any) -> None:
        arguments = defaults | signature.bind(*args, **kwargs).arguments
        for name, value in fixed.items():
            if arguments.get(name, value) not in (value, whole.parameters[name].default):
                raise ValueError(f"{type(args[0]).__name__} always has {name}={value}, not {arguments[name]}")
        rounding = arguments.pop("rounding", {})
        inherited(**arguments | fixed | rounding)

    construct.__signature__ = signature  # type: ignore[attr-defined]
    return construct
