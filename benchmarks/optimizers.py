"""Optimizer steps beside bitsandbytes' and torch's fused AdamW."""

import argparse
from functools import partial

import bitsandbytes
import torch

import bnb_ops
from benchmarks import floor, timing
from benchmarks.report import Table, versus

MOMENTS = {"AdamW": 2, "AdEMAMix": 3, "Lion": 1, "SGD": 1, "RMSprop": 1, "Adagrad": 1, "LAMB": 2, "LARS": 1}


def llama_shapes(hidden: int, layers: int) -> list[tuple[int, ...]]:
    attention = [(hidden, hidden), (hidden // 4, hidden)] * 2
    return [*attention, (4 * hidden, hidden), (4 * hidden, hidden), (hidden, 4 * hidden), (hidden,), (hidden,)] * layers


def parameters(shapes: list[tuple[int, ...]], args: argparse.Namespace) -> list[torch.nn.Parameter]:
    params = [torch.nn.Parameter(torch.randn(shape, device=args.device, dtype=args.dtype)) for shape in shapes]
    for parameter in params:
        parameter.grad = torch.randn_like(parameter)
    return params


def step_time(make, params: list[torch.nn.Parameter], device: str) -> float:
    return timing.eager([make(params, lr=1e-4).step], device)


def model_shapes(device: str) -> list[tuple[int, ...]]:
    return llama_shapes(2048, 16) if device == "cuda" else llama_shapes(1024, 4)


def adamw(args: argparse.Namespace) -> Table:
    table = Table("A step of AdamW8bit, eager, µs")
    for name, shapes in (("model", model_shapes(args.device)), ("LoRA", [(16, 4096)] * 448)):
        params = parameters(shapes, args)
        count = sum(parameter.numel() for parameter in params)
        makers = {
            "bnb_ops": bnb_ops.optim.AdamW8bit,
            "paged": bnb_ops.optim.PagedAdamW8bit,
            "bitsandbytes": bitsandbytes.optim.AdamW8bit,
            "torch fused": partial(torch.optim.AdamW, fused=True),
        }
        times = {label: step_time(make, params, args.device) for label, make in makers.items()}
        times["floor"] = floor.traffic(count * (3 * args.dtype.itemsize + 4), args.device)
        table.add(
            {"tensors": f"{name}: {len(params)}, {count / 1e6:.0f}M"} | versus(times, "bitsandbytes", "torch fused")
        )
    return table


def every_rule(args: argparse.Namespace) -> Table:
    table = Table("A step of each optimizer on a model's tensors, eager, µs")
    params = parameters(model_shapes(args.device), args)
    count = sum(parameter.numel() for parameter in params)
    for name, moments in MOMENTS.items():
        row = {"optimizer": name}
        for bits in (8, 32):
            make = partial(
                getattr(bnb_ops.optim, name), optim_bits=bits, **({"momentum": 0.9} if name in ("SGD", "LARS") else {})
            )
            read = 2 * args.dtype.itemsize + moments * bits / 8
            # A clipped step needs its norms first, so it reads everything twice.
            moved = read * (2 if name in ("LAMB", "LARS") else 1) + read - args.dtype.itemsize
            row |= {
                f"{bits}-bit": step_time(make, params, args.device),
                f"floor, {bits}-bit": floor.traffic(count * moved, args.device),
            }
        table.add(row)
    return table
