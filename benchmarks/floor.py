"""The least time that the hardware allows, from rates measured in the same run."""

from functools import cache, partial

import torch

from benchmarks import timing


@cache
def read(nbytes: int, device: str) -> float:
    """µs for a kernel that only reads that many bytes, launched like the others."""
    buffers = [
        torch.randint(1 << 30, (nbytes // 4,), dtype=torch.int32, device=device)
        for _ in range(timing.copies_for(nbytes))
    ]
    if device == "cpu":
        return timing.eager([buffer.view(torch.float32).sum for buffer in buffers], device)
    from benchmarks.read_kernel import read_all

    return timing.captured([partial(read_all, buffer) for buffer in buffers])


@cache
def _flops_per_us(device: str, dtype: torch.dtype) -> float:
    size = 4096 if device == "cuda" else 1024
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / timing.on_device([lambda: a @ b.t()], device)


def product(nbytes: int, flops: int, device: str, dtype: torch.dtype) -> float:
    # Many CPUs multiply 16-bit floats faster by widening them.
    dtypes = {dtype, torch.float32} if device == "cpu" else {dtype}
    return max(read(nbytes, device), flops / max(_flops_per_us(device, each) for each in dtypes))


@cache
def _copy_bytes_per_us(device: str) -> float:
    source, target = torch.randn(2, 1 << (28 if device == "cuda" else 25), device=device)
    return 2 * source.nbytes / timing.eager([lambda: target.copy_(source)], device)


def traffic(nbytes: float, device: str) -> float:
    """µs to move that many bytes, reads and writes together, at the rate of a large copy."""
    return nbytes / _copy_bytes_per_us(device)
