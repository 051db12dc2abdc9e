"""Randomly drawn cases that nobody tuned for, the worst against bitsandbytes first."""

import argparse
import copy
import math
import random
from collections.abc import Callable, Iterator
from functools import partial

import bitsandbytes
import torch

import bnb_ops
from benchmarks import floor, layers_4bit, layers_int8, timing
from benchmarks.report import Table, versus

LIBRARIES = (bnb_ops, bitsandbytes)
# A name, each library's calls, ours one size up, and the floor.
Case = tuple[str, list[list[timing.Call]], list[timing.Call] | None, float]


def _between(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def _draw_settings(draw: random.Random, args: argparse.Namespace) -> argparse.Namespace:
    drawn = copy.copy(args)
    drawn.dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    drawn.blocksize = draw.choice([64, 64, 64, 128, 256, 1024])
    drawn.quant_type, drawn.plain = draw.choice(["nf4", "fp4"]), draw.random() < 0.3
    widest = 16384 if args.device == "cuda" else 4096
    granules = draw.choices([256, 64, 32, 8, 1], [4, 4, 1, 1, 1], k=2)
    drawn.n, drawn.k = (_between(draw, 256, widest) // granule * granule for granule in granules)
    # Kernels change at powers of two, so half of the cases end at one.
    most = 4096 if args.device == "cuda" else 256
    drawn.m = draw.choice([_between(draw, 1, most), 1 << draw.randrange(most.bit_length())])
    return drawn


def _forward_and_backward(layer: torch.nn.Module, x: torch.Tensor) -> None:
    with torch.enable_grad():
        result = layer(x := x.detach().requires_grad_())
        torch.autograd.grad(result, x, result)


INTERFACES: dict[str, Callable] = {
    "module": lambda layer: layer,
    "compiled": lambda layer: torch.compile(layer, backend="aot_eager", dynamic=False),
    "backward": lambda layer: partial(_forward_and_backward, layer),
}


def _layer_cases(draw: random.Random, s: argparse.Namespace) -> Iterator[Case]:
    dense = layers_4bit.dense_layer(s.n, s.k, s)
    rows = torch.randn(s.m + 1, s.k, device=s.device, dtype=s.dtype)
    kinds = {
        f"{s.quant_type}/{s.blocksize}": (partial(layers_4bit.quantized_layer, dense=dense, args=s), 0.52),
        "int8": (partial(layers_int8.quantized_layer, dense=dense), 1),
    }
    for kind, (build, weight_bytes) in kinds.items():
        interface = draw.choices(list(INTERFACES), [4, 1, 2])[0]
        torch.compiler.reset()
        copies = min(4, timing.copies_for(s.n * s.k)) if interface != "compiled" else 1
        layers = [[INTERFACES[interface](build(library)) for _ in range(copies)] for library in LIBRARIES]
        calls = [[partial(layer, rows[:-1]) for layer in group] for group in layers]
        least = floor.product(int(s.n * s.k * weight_bytes), 2 * s.m * s.n * s.k, s.device, s.dtype)
        longer = [partial(layer, rows) for layer in layers[0]]
        yield f"{kind} {interface}, {s.m} rows", calls, longer, least * (2 if interface == "backward" else 1)


def _other_case(draw: random.Random, s: argparse.Namespace) -> Case:
    weight = torch.randn(s.n, s.k, device=s.device, dtype=s.dtype)
    four_bit = {"blocksize": s.blocksize, "quant_type": s.quant_type, "compress_statistics": not s.plain}
    picks = torch.randint(s.n, (s.m,), device=s.device)

    def codec(name: str, settings: dict, decodes: bool, library) -> timing.Call:
        quantize = partial(getattr(library.functional, f"quantize_{name}"), weight, **settings)
        return partial(getattr(library.functional, f"dequantize_{name}"), *quantize()) if decodes else quantize

    def embedding(kind: str, library) -> timing.Call:
        layer = getattr(library.nn, kind)(s.n, s.k, dtype=s.dtype, device="meta")
        layer.weight = type(layer.weight)(weight.cpu(), False, **layer.weight.__dict__)
        return partial(layer.to(s.device), picks)

    def step(kind: str, library) -> timing.Call:
        parameter = torch.nn.Parameter(weight.clone())
        parameter.grad = weight
        return getattr(library.optim, kind)([parameter]).step

    element = s.dtype.itemsize
    makers = {
        "quantize_4bit": (partial(codec, "4bit", four_bit, False), s.n * (element + 0.5)),
        "dequantize_4bit": (partial(codec, "4bit", four_bit, True), s.n * (element + 0.5)),
        "quantize_blockwise": (partial(codec, "blockwise", {"blocksize": s.blocksize}, False), s.n * (element + 1)),
        "dequantize_blockwise": (partial(codec, "blockwise", {"blocksize": s.blocksize}, True), s.n * (element + 1)),
        "int8_vectorwise_quant": (
            lambda lib: partial(lib.functional.int8_vectorwise_quant, weight),
            s.n * (element + 1),
        ),
        f"EmbeddingNF4, {s.m} rows": (partial(embedding, "EmbeddingNF4"), s.m * (element + 0.5)),
        f"Embedding8bit, {s.m} rows": (partial(embedding, "Embedding8bit"), s.m * (element + 1)),
        "AdamW8bit": (partial(step, "AdamW8bit"), s.n * (3 * element + 4)),
        "Lion32bit": (partial(step, "Lion32bit"), s.n * (3 * element + 8)),
    }
    name = draw.choice(list(makers))
    make, column_bytes = makers[name]
    return name, [[make(library)] for library in LIBRARIES], None, floor.traffic(column_bytes * s.k, s.device)


def _time_peer(calls: list[timing.Call], device: str, seconds: float) -> float | None:
    try:
        return timing.eager(calls, device, seconds)
    except (AssertionError, RuntimeError, ValueError):  # a case that it cannot do
        return None


@torch.no_grad()
def sweep(args: argparse.Namespace) -> Table:
    draw, rows, seconds = random.Random(args.seed), [], 0.01 if args.device == "cuda" else 0.03
    for _ in range(args.draws):
        s = _draw_settings(draw, args)
        for name, (ours, theirs), longer, least in [*_layer_cases(draw, s), _other_case(draw, s)]:
            time = timing.eager(ours, args.device, seconds)
            times = {"bnb_ops": time, "bitsandbytes": _time_peer(theirs, args.device, seconds), "floor": least}
            row = {"case": name, "N×K": f"{s.n}×{s.k}", "dtype": str(s.dtype).removeprefix("torch.")}
            cliff = longer and timing.eager(longer, args.device, seconds) / time * s.m / (s.m + 1)
            rows.append(row | versus(times, "bitsandbytes", "floor") | {"one more row, per row": cliff})
    table = Table("Random cases, eager, µs")
    for row in sorted(rows, key=lambda row: row["× bitsandbytes"] or math.inf):
        table.add(row)
    return table
