"""Loading the package, in processes of their own."""

import shutil
from pathlib import Path

import pytest

import bnb_ops
import bnb_ops_switch
from bnb_ops._native import kernels
from support import run_python


@pytest.fixture
def package(tmp_path):
    shutil.copytree(Path(bnb_ops_switch.__file__).parent, tmp_path / "bnb_ops_switch")
    return shutil.copytree(Path(bnb_ops.__file__).parent, tmp_path / "bnb_ops")


@pytest.mark.parametrize("hide_gpus", [False, True])
def test_import_is_silent_and_changes_nothing_global(tmp_path, hide_gpus):
    script = """
        import sys, torch
        finders, modules = list(sys.meta_path), set(sys.modules)
        import bnb_ops
        assert sys.meta_path == finders
        assert not torch.cuda.is_initialized()
        new = set(sys.modules) - modules
        assert not {"bitsandbytes", "transformers", "torch._dynamo"} & new, new
        for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
            bnb_ops.functional.quantize_4bit(torch.randn(128, 256, device=device))[0].cpu()
    """
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else {}
    done = run_python(script, CUDA_HOME=str(tmp_path), LD_LIBRARY_PATH=str(tmp_path), **hidden)
    assert done.stdout + done.stderr == ""


def test_a_missing_library_is_named(package):
    (library,) = package.glob("lib/kernels_cpu.*")
    library.unlink()
    done = run_python("import bnb_ops", check=False, PYTHONPATH=str(package.parent))
    assert done.stderr.splitlines()[-1] == f"ImportError: {library} is missing: reinstall bnb_ops"


def test_operators_that_cannot_be_compiled_are_named(package, tmp_path):
    for library in package.glob("lib/operators_*"):
        library.unlink()
    done = run_python(
        "import bnb_ops",
        check=False,
        PYTHONPATH=str(package.parent),
        XDG_CACHE_HOME=str(tmp_path),
        CXX=str(tmp_path / "absent"),
    )
    assert "operators_torch" in done.stderr.splitlines()[-1]
    assert "could not compile it" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("setup", "message"), [("torch.version.hip = '7.0'", "ROCm"), ("", "built without CUDA")])
def test_a_cuda_tensor_is_told_why_it_cannot_run(cuda, package, setup, message):
    for library in package.glob("lib/kernels_cuda*"):
        library.unlink()
    script = f"""
        import torch
        x = torch.randn(64, device="cuda")
        {setup}
        import bnb_ops
        bnb_ops.functional.quantize_4bit(x.cpu())
        bnb_ops.functional.quantize_4bit(x)
    """
    last_line = run_python(script, check=False, PYTHONPATH=str(package.parent)).stderr.strip().splitlines()[-1]
    assert "bnb_ops cannot run on cuda:0" in last_line
    assert message in last_line


def test_the_environment_caps_the_level():
    script = "from bnb_ops._native import kernels; print(kernels['cpu'].level())"
    assert run_python(script, BNB_OPS_CPU_LEVEL="scalar").stdout == "scalar\n"
    with pytest.raises(ValueError, match="unknown kernel level 'sse': expected one of scalar"):
        kernels["cpu"].cap("sse")
