"""Linear8bitLt beside bitsandbytes' and dense layers."""

import argparse
from functools import partial

import bitsandbytes
import torch

import bnb_ops
from benchmarks import floor, timing
from benchmarks.layers_4bit import dense_layer, rotation
from benchmarks.report import Table, versus


def quantized_layer(library, dense: torch.nn.Linear) -> torch.nn.Module:
    layer = library.nn.Linear8bitLt(dense.in_features, dense.out_features, False, False, threshold=6.0, device="meta")
    codes, absmax, _ = bnb_ops.functional.int8_vectorwise_quant(dense.weight)
    layer.weight = library.nn.Int8Params(codes, requires_grad=False, CB=codes, SCB=absmax)
    return layer.eval()


def forward(args: argparse.Namespace) -> Table:
    table = Table(f"Linear8bitLt forward, threshold 6, {args.outliers} outlier columns, eager unless stated, µs")
    for n, k in args.shapes:
        dense = dense_layer(n, k, args)
        layers = {library.__name__: rotation(quantized_layer(library, dense)) for library in (bnb_ops, bitsandbytes)}
        layers["dense"] = rotation(dense)
        for m in args.rows:
            x = torch.randn(m, k, device=args.device, dtype=args.dtype).clamp(-5, 5)
            x[:, torch.randperm(k)[: args.outliers]] = 20
            calls = {
                name: [partial(layer, x) for layer in group[: 4 if m > 512 else None]] for name, group in layers.items()
            }
            calls["bitsandbytes"] = calls["bitsandbytes"][:8]  # it is bound by the host
            with torch.no_grad():
                times = {name: timing.eager(group, args.device) for name, group in calls.items()}
                if args.device == "cuda":
                    times |= {f"{name}, graph": timing.captured(calls[name]) for name in ("bnb_ops", "dense")}
            # int8 arithmetic is twice as fast as 16-bit.
            times["floor"] = floor.product(n * k, m * n * k, args.device, args.dtype)
            table.add({"N×K": f"{n}×{k}", "rows": m} | versus(times, "bitsandbytes", "dense"))
    return table
