"""Sizes and formats that nobody tuned for."""

import argparse
import math
import random

import torch

from benchmarks import timing

Settings = argparse.Namespace  # a weight of n by k, m rows of input, and the formats


def _between(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def changed(s: Settings, **changes: object) -> Settings:
    return Settings(**vars(s) | changes)


def draw_settings(draw: random.Random, args: argparse.Namespace) -> Settings:
    widest, most = (16384, 4096) if args.device == "cuda" else (4096, 256)
    granules = draw.choices([256, 64, 32, 8, 1], [4, 4, 1, 1, 1], k=2)
    n, k = (_between(draw, 256, widest) // granule * granule for granule in granules)
    return changed(
        args,
        dtype=draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]),
        blocksize=draw.choice([64, 64, 64, 128, 256, 1024]),
        quant_type=draw.choice(["nf4", "fp4"]),
        plain=draw.random() < 0.3,
        n=n,
        k=k,
        # Kernels change at powers of two, so half of the cases end at one.
        m=draw.choice([_between(draw, 1, most), 1 << draw.randrange(most.bit_length())]),
        shift=0,
    )


def peer_time(measure: timing.Call, s: Settings, multiplies_4bit: bool) -> object:
    """None where bitsandbytes cannot do the case."""
    if multiplies_4bit and s.device == "cuda" and s.n % 2:  # a misaligned store would end the process's use of the GPU
        return None
    try:
        return measure()
    except torch.AcceleratorError:
        raise
    except (AssertionError, RuntimeError, ValueError):
        return None
