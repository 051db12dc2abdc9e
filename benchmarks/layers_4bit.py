"""Linear4bit beside bitsandbytes', dense and int4 layers."""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import bitsandbytes
import torch

import bnb_ops
from benchmarks import floor, int4_peers, timing
from benchmarks.report import Table, versus

Layers = list[Callable[[torch.Tensor], torch.Tensor]]


def dense_layer(n: int, k: int, args: argparse.Namespace) -> torch.nn.Linear:
    layer = torch.nn.Linear(k, n, bias=False, device="meta").requires_grad_(False)
    layer.weight = torch.nn.Parameter(torch.randn(n, k, device=args.device, dtype=args.dtype).mul_(0.02), False)
    return layer


def rotation(layer: torch.nn.Module) -> Layers:
    nbytes = sum(tensor.nbytes for tensor in layer.state_dict().values())
    return [layer, *(copy.deepcopy(layer) for _ in range(timing.copies_for(nbytes) - 1))]


def quantized_layer(library, dense: torch.nn.Linear, args: argparse.Namespace) -> torch.nn.Module:
    assert library.nn.Linear4bit.__module__.startswith(library.__name__), "hf.enable() has replaced the peer"
    settings = {"compress_statistics": not args.plain, "quant_type": args.quant_type}
    layer = library.nn.Linear4bit(
        dense.in_features, dense.out_features, False, args.compute_dtype or args.dtype, **settings, device="meta"
    )
    if library is bitsandbytes and args.device == "cpu":  # its CPU quantizer takes seconds; the bytes are the same
        ours = quantized_layer(bnb_ops, dense, args).weight
        layer.weight = library.nn.Params4bit.from_prequantized(
            ours.data, ours.quant_state.as_dict(packed=True), device="cpu", module=layer
        )
        return layer
    layer.weight = library.nn.Params4bit(dense.weight.data, blocksize=args.blocksize, module=layer, **settings)
    return layer.to(args.device)


def peer_repacks(n: int, k: int, blocksize: int) -> bool:
    """In eval(), bitsandbytes has its fastest CPU kernel, which takes whole tiles and computes in bf16."""
    return n % 32 == 0 == k % blocksize


def contenders(n: int, k: int, args: argparse.Namespace) -> dict[str, Layers]:
    dense = dense_layer(n, k, args)
    return {
        "bnb_ops": rotation(quantized_layer(bnb_ops, dense, args)),
        "bitsandbytes": rotation(quantized_layer(bitsandbytes, dense, args)),
        "dense": rotation(dense),
    }


def stored_bytes(layer: torch.nn.Module) -> int:
    return layer.weight.nbytes + layer.weight.absmax.nbytes


def forward(args: argparse.Namespace) -> Table:
    table = Table("Linear4bit forward, µs")
    for n, k in args.shapes:
        layers = contenders(n, k, args)
        if args.device == "cpu":
            for layer in layers["bitsandbytes"]:
                layer.train(not peer_repacks(n, k, args.blocksize))
            layers["decode + matmul"] = [partial(_decode_and_multiply, layer.weight) for layer in layers["bnb_ops"][:2]]
        peers = {name: rotation(int4_peers.PEERS[name](layers["dense"][0])) for name in args.peers}
        for m in args.rows:
            x = torch.randn(m, k, device=args.device, dtype=args.dtype)
            timer = timing.eager if args.eager else timing.on_device
            # Many rows are bound by arithmetic, so a few weights do as well as the whole rotation.
            with torch.no_grad():
                times = {
                    name: timer([partial(layer, x) for layer in group[: 4 if m > 512 else None]], args.device)
                    for name, group in (layers | peers).items()
                }
            times["floor"] = floor.product(stored_bytes(layers["bnb_ops"][0]), 2 * m * n * k, args.device, args.dtype)
            table.add({"N×K": f"{n}×{k}", "rows": m} | versus(times, "bitsandbytes", "dense", "floor"))
    return table


def _decode_and_multiply(weight: bnb_ops.nn.Params4bit, x: torch.Tensor) -> torch.Tensor:
    return x @ bnb_ops.functional.dequantize_4bit(weight, weight.quant_state).t()


def training(args: argparse.Namespace) -> Table:
    table = Table("Linear4bit forward and backward, eager, µs")
    for n, k in args.shapes:
        layers = contenders(n, k, args)
        for m in args.rows:
            x = torch.randn(m, k, device=args.device, dtype=args.dtype)
            times = {
                name: timing.eager([partial(timing.forward_and_backward, layer, x) for layer in group[:4]], args.device)
                for name, group in layers.items()
            }
            times["floor"] = 2 * floor.product(
                stored_bytes(layers["bnb_ops"][0]), 2 * m * n * k, args.device, args.dtype
            )
            table.add({"N×K": f"{n}×{k}", "rows": m} | versus(times, "bitsandbytes", "dense"))
    return table


def host_cost(args: argparse.Namespace) -> Table:
    """The weight is so small that the device is never what the host waits for."""
    table = Table("Host cost of one eager Linear4bit call, µs")
    dense = dense_layer(256, 1024, args)
    layers = {library.__name__: quantized_layer(library, dense, args) for library in (bnb_ops, bitsandbytes)} | {
        "dense": dense
    }
    for m in args.rows:
        x = torch.randn(m, 1024, device=args.device, dtype=args.dtype)
        with torch.no_grad():
            times = {name: timing.eager([partial(layer, x)], args.device, 0.1) for name, layer in layers.items()}
        table.add({"rows": m} | versus(times, "bitsandbytes", "dense"))
    return table
