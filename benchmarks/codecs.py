"""Quantizing and dequantizing whole tensors."""

import argparse
from functools import partial

import bitsandbytes
import torch

import bnb_ops
from benchmarks import floor, timing
from benchmarks.report import Table, versus


def codecs(args: argparse.Namespace) -> Table:
    table = Table("Codecs, eager, µs")
    for n, k in args.shapes:
        weights = [torch.randn(n, k, device=args.device, dtype=args.dtype) for _ in range(timing.copies_for(n * k * 2))]
        four_bit = {"blocksize": args.blocksize, "quant_type": args.quant_type}
        formats = [
            ("4bit", "plain", 0.5 + 4 / args.blocksize, four_bit),
            ("4bit", "nested", 0.5 + 1 / args.blocksize, four_bit | {"compress_statistics": True}),
            ("blockwise", "plain", 1 + 4 / 256, {"blocksize": 256}),
        ]
        for name, scales, code_bytes, settings in formats:
            encode, decode = {}, {}
            for library in (bnb_ops, bitsandbytes):
                quantize = partial(getattr(library.functional, f"quantize_{name}"), **settings)
                dequantize = getattr(library.functional, f"dequantize_{name}")
                inputs = weights if args.device == "cuda" or library is bnb_ops else weights[:1]
                encode[library.__name__] = timing.eager([partial(quantize, weight) for weight in inputs], args.device)
                decode[library.__name__] = timing.eager(
                    [partial(dequantize, *quantize(weight)) for weight in inputs], args.device
                )
            least = floor.traffic(n * k * (args.dtype.itemsize + code_bytes), args.device)
            for verb, times in (("quantize", encode), ("dequantize", decode)):
                row = {"N×K": f"{n}×{k}", "function": f"{verb}_{name}", "scales": scales}
                table.add(row | versus(times | {"floor": least}, "bitsandbytes", "floor"))
        search = partial(bnb_ops.functional.quantize_4bit, **four_bit, compress_statistics=True, scale_search=True)
        times = {"bnb_ops": timing.eager([partial(search, weight) for weight in weights], args.device)}
        row = {"N×K": f"{n}×{k}", "function": "quantize_4bit", "scales": "nested, searched"}
        table.add(row | versus(times | {"bitsandbytes": None, "floor": None}, "bitsandbytes", "floor"))
    return table
