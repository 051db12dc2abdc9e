"""Helpers that several test files share."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from safetensors.torch import load_file

import bnb_ops

DATA = Path(__file__).parent / "data"
COMMAND = "from bnb_ops_switch.cli import main; main()"
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
BLOCKSIZES = [32, 64, 128, 256, 512, 1024, 2048, 4096]


@functools.cache
def _all_vectors():
    return load_file(DATA / "bitsandbytes-cuda.safetensors")


def vectors(case, device="cpu"):
    """What bitsandbytes computed on an H100."""
    prefix = f"{case}/"
    return {
        key.removeprefix(prefix): value.to(device, copy=True)
        for key, value in _all_vectors().items()
        if key.startswith(prefix)
    }


def error(result, reference):
    """Relative, in the Frobenius norm."""
    reference = reference.double()
    return ((result.double().to(reference.device) - reference).norm() / reference.norm()).item()


def same_bits(a, b):
    def raw(tensor):
        return tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(raw(a), raw(b))


def misaligned(tensor):
    """The same values, one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def run_python(source, *arguments, check=True, **environment):
    """Runs a script in a process of its own, since `enable()` and imports cannot be undone."""
    path = os.pathsep.join(
        [str(Path(__file__).parent), str(Path(bnb_ops.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    )
    done = subprocess.run(
        [sys.executable, "-Xfaulthandler", "-c", textwrap.dedent(source), *map(str, arguments)],
        cwd=Path(__file__).parent,  # in the checkout's root, its package would hide the one on the path
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or done.returncode == 0, f"status {done.returncode}: {done.stderr[-4000:]}"
    return done


def under(library, script, *arguments):
    """Runs a script with "bnb_ops" or "bitsandbytes" behind the Hugging Face libraries."""
    switch = "import bnb_ops; bnb_ops.hf.enable()\n" if library == "bnb_ops" else ""
    header = f"{switch}import sys\nfrom models import *\nfrom support import *\nLIBRARY = {library!r}\n"
    return run_python(header + textwrap.dedent(script), *arguments).stdout


def peak_bytes(work):
    """The largest single CPU allocation of `work`, or the most GPU memory that it adds."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    on_gpu = torch.cuda.max_memory_allocated() - before if torch.cuda.is_initialized() else 0
    return max(on_gpu, *(event.self_cpu_memory_usage for event in profile.events()))
