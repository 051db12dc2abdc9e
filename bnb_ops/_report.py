"""What `bnb-ops info` prints."""

from pathlib import Path

import torch

import bnb_ops
from bnb_ops._native import kernels, operators
from bnb_ops.functional import dequantize_4bit, quantize_4bit


def _check(device: torch.device) -> None:
    weight = torch.randn(128, 256, device=device, dtype=torch.float16)
    x = torch.randn(4, 256, device=device, dtype=torch.float16)
    packed, state = quantize_4bit(weight, quant_type="nf4")
    codes, absmax, _ = torch.ops.bnb.quantize_int8(weight)
    parameter = torch.zeros(4096, device=device)
    parameter.grad = torch.ones_like(parameter)
    bnb_ops.optim.Adam8bit([parameter], lr=1.0).step()
    for name, result, expected in [
        ("4-bit", bnb_ops.matmul_4bit(x, packed, state), x @ dequantize_4bit(packed, state).t()),
        ("int8", torch.ops.bnb.linear_int8(x, codes, absmax), x @ weight.t()),
        ("optimizer", parameter, -parameter.grad),
    ]:
        error = float((result - expected).float().norm() / expected.float().norm())
        if not error < 0.05:
            raise RuntimeError(f"the {name} result is off by {error:.0%}")


def report() -> bool:
    """Whether every device passed."""
    print(f"bnb_ops {bnb_ops.__version__}, {Path(__file__).parent}")
    print(f"torch {torch.__version__}, operators in {operators}")
    print(f"CUDA kernels built for: {kernels['cuda'].architectures if 'cuda' in kernels else 'none for this torch'}")
    passed = True
    gpus = [*(f"cuda:{i}" for i in range(torch.cuda.device_count())), *["mps"] * torch.mps.is_available()]
    for device in map(torch.device, ["cpu", *gpus]):
        name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                _check(device)
                print(f"{name}: {kernels[device.type].level()} kernels, ok")
        except RuntimeError as error:
            print(f"{name}: failed: {error}")
            passed = False
    return passed
