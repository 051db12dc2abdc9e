"""Makes `import bitsandbytes`, and questions about that package, reach bnb_ops."""

import importlib
import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from bnb_ops_switch import internals

ALIAS = "bitsandbytes"
# The release whose API and formats we match. Libraries compare it with their minimums.
API_VERSION = "0.51.0"

options = {"dense_experts": False, "scale_search": False}


def enable(*, dense_experts: bool | None = None, scale_search: bool | None = None) -> None:
    """From now on this process gets bnb_ops wherever it asks for bitsandbytes, installed or not.

    The options hold for the models that transformers quantizes from then on, and both start off. `dense_experts`
    leaves fused experts unquantized, as bitsandbytes does. `scale_search` is `quantize_4bit`'s.
    """
    asked = {"dense_experts": dense_experts, "scale_search": scale_search}
    options.update({name: value for name, value in asked.items() if value is not None})
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    loaded = [name for name in sys.modules if name.partition(".")[0] == ALIAS]
    for name in loaded:
        del sys.modules[name]
    if loaded:
        warnings.warn(
            "bitsandbytes was imported before bnb_ops.hf.enable(). Layers that were already built from it "
            "will no longer be recognised as quantized.",
            stacklevel=2,
        )
    internals.forget_earlier_answers(ALIAS, API_VERSION)
    for name, adapt in internals.ADAPTERS.items():
        if name in sys.modules:
            adapt(sys.modules[name])


def _ours(name: str) -> str:
    return "bnb_ops" + name.removeprefix(ALIAS)


class _AliasLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module(_ours(module.__name__))
        if module.__name__ == ALIAS:
            module.__dict__.update(__version__=API_VERSION, __getattr__=ours.__getattribute__)
        else:
            # The very same object: executed again, it would define a second Linear4bit.
            sys.modules[module.__name__] = ours


class _AdaptingLoader:
    """Another library's own loader, followed by our changes to the module."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        internals.ADAPTERS[module.__name__](module)


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Metadata-Version: 2.1\nName: {ALIAS}\nVersion: {API_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(path)


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == ALIAS or (name.startswith(f"{ALIAS}.") and importlib.util.find_spec(_ours(name))):
            return ModuleSpec(name, _AliasLoader(), is_package=True)
        if name in internals.ADAPTERS and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _AdaptingLoader(spec.loader)  # type: ignore[assignment]
            return spec
        return None

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if context is not None and context.name == ALIAS:
            yield _Distribution()
