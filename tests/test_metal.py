"""The Metal backend: on a Mac's GPU, and on Linux through the stand-in. `capped` runs the kernels' own tests on it."""

import contextlib
import copy
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import bnb_ops
import metal_stand_in
from support import FLOATS, error, run_python

on_linux = pytest.mark.skipif(not metal_stand_in.BUILDS, reason="the stand-in needs Linux and the source")


def train(model, x):
    model = copy.deepcopy(model).to(x.device)
    optimizer = bnb_ops.optim.AdamW8bit(model[0].parameters(), lr=1e-2)
    for _ in range(3):
        optimizer.zero_grad()
        (result := model(x)).float().square().sum().backward()
        optimizer.step()
    return result, model[0].weight.grad, model[0].weight


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("where", ["mps", pytest.param("stand-in", marks=on_linux)])
def test_layers_and_an_optimizer_match_the_cpu(where, dtype):
    # GitHub's Macs report a GPU on which nothing can be allocated.
    if where == "mps" and (not torch.mps.is_available() or "GITHUB_ACTIONS" in os.environ):
        pytest.skip("no Apple GPU")
    int8 = bnb_ops.nn.Linear8bitLt(96, 32, has_fp16_weights=False, threshold=1.0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 64), bnb_ops.nn.LinearNF4(64, 96), int8).to(dtype)
    x = torch.randn(4, 128, dtype=dtype)
    expected = train(model, x)
    with contextlib.nullcontext("mps") if where == "mps" else metal_stand_in.serving() as device:
        results = train(model, x.to(device))
    assert all(result.device.type == device for result in results)
    assert all(error(result.cpu(), truth) < 0.03 for result, truth in zip(results, expected, strict=True))


def test_every_operator_has_an_mps_kernel():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("bnb::")]
    assert len(names) > 10
    assert all(torch._C._dispatch_has_kernel_for_dispatch_key(name, "MPS") for name in names)


ROUND_TRIP = """
    import torch, metal_stand_in
    from bnb_ops import functional as F
    weight = torch.randn(64, 64).bfloat16()
    expected = F.dequantize_4bit(*F.quantize_nf4(weight))
    with metal_stand_in.serving():
        assert torch.equal(F.dequantize_4bit(*F.quantize_nf4(weight)), expected)
"""


@on_linux
def test_bf16_works_before_metal_has_the_type():
    run_python(ROUND_TRIP, METAL_STAND_IN_VERSION="300")


@on_linux
def test_a_kernel_that_differs_from_the_cpu_is_refused():
    broken = "'-D__builtin_fabsf(value)=0'"
    done = run_python(ROUND_TRIP, check=False, METAL_STAND_IN_FLAGS=broken)
    assert re.search(r"does not trust its Metal kernel.* 4-bit codes are wrong", done.stderr)


@on_linux
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
@pytest.mark.parametrize("dtype", range(3))
def test_the_shaders_are_cpp14_and_keep_address_spaces_apart(dtype):
    metal_stand_in.built()
    flags = ["-D__METAL_VERSION__=310", f"-DBNB_DTYPE={dtype}", f"-I{Path(__file__).parent / 'metal'}"]
    command = ["clang++", "-std=c++14", "-fsyntax-only", "-Wno-unknown-attributes", *flags, "-xc++"]
    subprocess.run([*command, metal_stand_in.TREE / "shaders.metal"], check=True)
