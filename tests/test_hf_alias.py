"""`enable()` takes effect whenever it is called, with bitsandbytes installed or not."""

import pytest

from models import save_llama
from support import run_python

# Every import path gives way to a copy of links that has no bitsandbytes in it.
HIDE = """
import os, pathlib, sys, tempfile
for i, entry in enumerate(sys.path):
    if entry and pathlib.Path(entry, "bitsandbytes").exists():
        sys.path[i] = tempfile.mkdtemp(dir=sys.argv[2])
        for path in pathlib.Path(entry).iterdir():
            if not path.name.startswith("bitsandbytes"):
                os.symlink(path, pathlib.Path(sys.path[i], path.name))
import importlib.util
assert importlib.util.find_spec("bitsandbytes") is None
"""
USE_LIBRARIES = """
import accelerate, peft, transformers.integrations.bitsandbytes, transformers.quantizers.auto
transformers.utils.is_bitsandbytes_available(), peft.import_utils.is_bnb_4bit_available()
"""
CHECK = """
import sys, bnb_ops
bnb_ops.hf.enable()
bnb_ops.hf.enable()
from models import *
model = load(sys.argv[1], "cpu", nf4())
assert libraries_of(model) == {"bnb_ops"}
assert type(model.hf_quantizer).__module__ == "bnb_ops.hf.quantizers"
assert logits(model).isfinite().all()

import accelerate, importlib.metadata, peft, bitsandbytes.nn.modules
from bitsandbytes.functional import QuantState
assert bitsandbytes.nn.modules is bnb_ops.nn.modules and QuantState is bnb_ops.functional.QuantState
assert bitsandbytes.matmul_4bit is bnb_ops.matmul_4bit
assert bitsandbytes.__version__ == importlib.metadata.version("bitsandbytes") == "0.51.0"
assert accelerate.utils.is_bnb_available("0.48") and peft.import_utils.is_bnb_4bit_available()
assert importlib.util.find_spec("bitsandbytes.no_such_module") is None
"""


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("late", [False, True])
def test_enable(tmp_path, installed, late):
    save_llama(tmp_path / "model")
    script = ("" if installed else HIDE) + (USE_LIBRARIES if late else "") + CHECK
    done = run_python(script, tmp_path / "model", tmp_path)
    assert ("bitsandbytes was imported before" in done.stderr) == (installed and late)


def test_our_quantizers_can_be_imported_before_transformers():
    run_python("import bnb_ops; bnb_ops.hf.enable(); import bnb_ops.hf.quantizers")


def test_without_enable_both_libraries_work_side_by_side():
    run_python("""
        import bnb_ops, bitsandbytes, torch
        assert bitsandbytes.nn.Linear4bit.__module__ == "bitsandbytes.nn.modules"
        weight = torch.randn(64, 128)
        packed, state = bnb_ops.functional.quantize_nf4(weight)
        theirs = bitsandbytes.functional.QuantState.from_dict(state.as_dict(packed=True), "cpu")
        decoded = bitsandbytes.functional.dequantize_4bit(packed, theirs)
        assert torch.equal(decoded, bnb_ops.functional.dequantize_4bit(packed, state))
    """)
