"""Turns a dense model into a quantized checkpoint, for `bnb-ops quantize`."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

# What a tokenizer or a processor is saved as.
_TEXT_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def _model_class(config: Any) -> Any:
    for auto, target in getattr(config, "auto_map", {}).items():
        if auto.startswith("AutoModel") and target.rpartition(".")[2] in (config.architectures or ()):
            return getattr(transformers, auto)
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    raise ValueError(f"its config names no model class that transformers has: architectures is {config.architectures}")


def _load(source: str, settings: Any, device: str, trust_remote_code: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    if earlier := getattr(config, "quantization_config", None):
        raise ValueError(f"it is already quantized, by {earlier.get('quant_method', 'bitsandbytes')}")
    try:
        model, report = _model_class(config).from_pretrained(
            source,
            dtype="auto",
            device_map=device,
            quantization_config=settings,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    except SafetensorError as error:
        raise ValueError(f"a weights file is truncated or damaged: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
    return model


def _companions(source: str, trust_remote_code: bool) -> list[Any]:
    def has(names: tuple[str, ...]) -> bool:
        find = transformers.utils.cached_file
        return any(find(source, name, _raise_exceptions_for_missing_entries=False) for name in names)

    kinds = [(transformers.AutoTokenizer, _TEXT_FILES), (transformers.AutoProcessor, _PROCESSOR_FILES)]
    return [auto.from_pretrained(source, trust_remote_code=trust_remote_code) for auto, names in kinds if has(names)]


def _dense_bytes(model: Any) -> int:
    def size(parameter: Any) -> int:
        state = getattr(parameter, "quant_state", None)
        if state is None and getattr(parameter, "SCB", None) is None:
            return parameter.nbytes
        return (parameter if state is None else state).shape.numel() * model.dtype.itemsize

    return sum(map(size, model.parameters()))


def convert(source: str, out: Path, settings: Any, device: str | None, trust_remote_code: bool) -> tuple[int, int]:
    """Returns the bytes of the weights before and after. `out` appears whole or not at all."""
    if out.exists() or out.is_symlink():
        raise ValueError(f"{out} already exists")
    if not out.parent.is_dir():
        raise ValueError(f"there is no folder {out.parent} to write in")
    if not Path(source).is_dir() and (Path(source).exists() or Path(source).is_absolute() or source.startswith(".")):
        raise ValueError("there is no such folder")
    if Path(source).is_dir() and not Path(source, "config.json").exists():
        raise ValueError("the folder has no config.json")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    try:
        model = _load(source, settings, device or str(accelerator or "cpu"), trust_remote_code)
        # Each shard passes through the host's memory.
        model.save_pretrained(staged := scratch / "model", max_shard_size="2GB")
        for companion in _companions(source, trust_remote_code):
            companion.save_pretrained(staged)
        after = sum(path.stat().st_size for path in staged.glob("*.safetensors"))
        staged.rename(out)  # which refuses a folder that something else has filled meanwhile
    finally:
        shutil.rmtree(scratch)
    return _dense_bytes(model), after
