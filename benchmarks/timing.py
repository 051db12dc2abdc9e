"""How everything is timed. docs/benchmarks.md explains why."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import torch

Call = Callable[[], object]
# Calls rotate over this many bytes of distinct weights, so that none is found in a cache.
ROTATION_BYTES = 300e6


def copies_for(nbytes: int) -> int:
    return max(2, min(200, int(ROTATION_BYTES // nbytes) + 1))


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def forward_and_backward(layer: Callable[..., torch.Tensor], x: torch.Tensor, *more: torch.Tensor) -> None:
    with torch.enable_grad():
        result = layer(x := x.detach().requires_grad_(), *more)
        torch.autograd.grad(result, x, result)


def eager(calls: Sequence[Call], device: str, seconds: float | None = None) -> float:
    """Median wall time of one call in µs, host cost included."""
    if seconds is None:
        seconds = 0.03 if device == "cuda" else 0.4

    def one_round(repeats: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            for call in calls:
                call()
        synchronize(device)
        return (time.perf_counter() - start) / repeats

    one_round(1)
    repeats = int(seconds / 7 / (first := one_round(1)))
    rounds = [one_round(max(1, repeats)) for _ in range(7 if repeats or first < seconds / 3 else 3)]
    return statistics.median(rounds) / len(calls) * 1e6


def captured(calls: Sequence[Call], least: int = 30) -> float:
    """Median GPU time of one call in µs, from replays of a CUDA graph."""
    calls = list(calls) * -(-least // len(calls))
    stream, graph = _capture_stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
        for event in events:
            graph.replay()
            event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in pairwise(events))
    # Heavy work lowers the clocks for a while. Resting keeps that out of the next figure.
    time.sleep(min(0.3, milliseconds * 0.02))
    return milliseconds / len(calls) * 1e3


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def on_device(calls: Sequence[Call], device: str) -> float:
    return captured(calls) if device == "cuda" else eager(calls, device)
