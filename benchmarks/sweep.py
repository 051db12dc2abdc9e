"""Randomly drawn cases that nobody tuned for, the worst against bitsandbytes first."""

import argparse
import math
import random
from collections.abc import Callable
from functools import cache, partial

import bitsandbytes
import torch

import bnb_ops
from benchmarks import timing
from benchmarks.draws import Settings, changed, draw_settings, peer_time
from benchmarks.report import Table, ranked, versus
from benchmarks.sweep_cases import OTHERS, PRODUCTS, Case

Timer = Callable[[], float]
# Just under a round size, a row has its longest ragged end.
NEIGHBOURS = {"m + 1": ("m", 1), "n + 1": ("n", 1), "k + 1": ("k", 1), "n - 1": ("n", -1), "k - 1": ("k", -1)}


def _timer(case: Case, interface: str, library, s: Settings) -> Timer:
    call = case.raw(s)[library is bitsandbytes] if interface == "op" else case.public(library, s)
    if interface == "compiled":
        torch.compiler.reset()
        call = partial(torch.compile(call.func, backend="aot_eager", dynamic=False), *call.args, **call.keywords)
    if interface == "captured" and s.device == "cuda":
        torch.cuda.empty_cache()  # a capture cannot take the memory of the graphs before it
        return partial(timing.captured, [call], least=max(1, min(20, int(500 / case.floor(s)))))
    return partial(timing.eager, [call], s.device, 0.015)


def _in_turns(device: str, *timers: Timer) -> list[float]:
    """A shared CPU's speed changes by half within a second, so each timer has several turns, and its best counts."""
    turns = [[timer() for timer in timers] for _ in range(5 if device == "cpu" else 1)]
    return [min(times) for times in zip(*turns, strict=True)]


def _both_libraries(case: Case, interface: str, s: Settings, multiplies_4bit: bool) -> dict[str, float | None]:
    ours = _timer(case, interface, bnb_ops, s)
    both = peer_time(lambda: _in_turns(s.device, ours, _timer(case, interface, bitsandbytes, s)), s, multiplies_4bit)
    return dict(zip(("bnb_ops", "bitsandbytes"), both or (*_in_turns(s.device, ours), None), strict=True))


def _allocated(call: timing.Call) -> int:
    call()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profile:
        call()
    changes = (event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    return sum(change for change in changes if change > 0)


def _steps(case: Case, grown: str, s: Settings) -> dict[str, float | str | None]:
    """Our time at sizes nearby and far off, against that at `s`, for the same work. The host is left out."""
    timer = _timer(case, "captured", bnb_ops, s)
    if s.device == "cuda":
        timer = cache(timer)

    def against(**changes: int) -> float:
        other = changed(s, **changes)
        more_work = math.prod(getattr(other, size) / getattr(s, size) for size in case.sizes)
        time, other_time = _in_turns(s.device, timer, _timer(case, "captured", bnb_ops, other))
        return other_time / time / more_work

    steps = {
        name: against(**{size: getattr(s, size) + step}) if size in case.sizes else None
        for name, (size, step) in NEIGHBOURS.items()
    }
    tenfold = {grown: 10 * getattr(s, grown)}
    small, large = (_allocated(case.public(bnb_ops, size)) for size in (s, changed(s, **tenfold)))
    memory = large / small / 10 if small else None
    return steps | {"misaligned": against(shift=1), "10 ×": grown, "its time": against(**tenfold), "its memory": memory}


@torch.no_grad()
def sweep(args: argparse.Namespace) -> Table:
    draw, rows, others = random.Random(args.seed), [], list(OTHERS)
    for i in range(args.draws):
        s = draw_settings(draw, args)
        for name in (draw.choice(list(PRODUCTS)), others[i % len(others)]):
            case = (PRODUCTS | OTHERS)[name]
            interface = draw.choice(case.interfaces)
            grown = draw.choice([size for size in case.sizes if getattr(s, size) <= 8192] or "n")
            if args.only and args.only not in name:
                continue
            row = {
                "case": name,
                "interface": interface,
                "m×n×k": "×".join(str(getattr(s, size)) for size in case.sizes),
                "format": f"{str(s.dtype).removeprefix('torch.')} {s.quant_type}/{s.blocksize}",
            }
            times = _both_libraries(case, interface, s, "Linear4bit" in name)
            row |= versus(times | {"floor": case.floor(s)}, "bitsandbytes", "floor")
            rows.append(row | _steps(case, grown, s))
    return ranked("Random cases, µs", rows)
