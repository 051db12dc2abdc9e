import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import metal_stand_in
from bnb_ops._native import kernels

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# That cache's key leaves out our C++ gradients, so it would replay those of an earlier build.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)  # enough to split work, without every worker taking every core


def require(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


def levels():
    cuda = kernels["cuda"].levels if "cuda" in kernels else ["none"]
    return (
        [f"cpu-{level}" for level in kernels["cpu"].levels]
        + [f"cuda-{level}" for level in cuda]
        + ["cpu-metal"] * metal_stand_in.BUILDS
    )


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    require(request.param)
    return request.param


@pytest.fixture
def cuda():
    require("cuda")
    return "cuda"


@pytest.fixture(params=levels())
def capped(request):
    """A device, held to each level of kernels that it can run. On Linux the Metal shaders are one of the CPU's."""
    device, level = request.param.split("-")
    require(device)
    if level == "metal":
        with metal_stand_in.serving():
            yield device
        return
    backend = kernels[device]
    best = backend.level()
    if backend.levels.index(level) > backend.levels.index(best):
        pytest.skip(f"this machine stops at {best}")
    backend.cap(level)
    yield device
    backend.cap(best)
