"""A layer of experts in 4 or 8 bits, beside transformers' dense `grouped_mm` one."""

import argparse
import copy
from functools import partial

import torch

import bnb_ops
from benchmarks import floor, timing
from benchmarks.report import Table, versus


def dense_experts(args: argparse.Namespace, width: int, hidden: int) -> torch.nn.Module:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts": args.experts}
    with torch.device(args.device):
        layer = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")).to(args.dtype)
    for stack in layer.requires_grad_(False).parameters():
        stack.normal_(std=0.02)
    return layer


def forward(args: argparse.Namespace, backward: bool = False) -> Table:
    from bnb_ops.hf import experts

    table = Table(f"{args.experts} experts, {args.top} to a token{', forward and backward' * backward}, µs")
    for width, hidden in args.shapes:
        dense = dense_experts(args, width, hidden)
        ours = copy.deepcopy(dense)
        if args.int8:
            experts.convert(ours, experts.ExpertsInt8, bnb_ops.nn.Int8Params(), threshold=6.0)
        else:
            weight = bnb_ops.nn.Params4bit(None, False, None, args.blocksize, not args.plain, args.quant_type)
            experts.convert(ours, experts.Experts4bit, weight, compute_dtype=args.compute_dtype)
        ours.to(args.device)
        expert_bytes = sum(tensor.nbytes for tensor in ours.state_dict().values()) / args.experts
        for tokens in args.rows:
            x = torch.randn(tokens, hidden, device=args.device, dtype=args.dtype)
            # Each call has its own routes, so that few tokens do not find their experts in the cache.
            draws = torch.rand(30 if tokens <= 32 else 3, tokens, args.experts, device=args.device).topk(args.top)
            routings = list(zip(draws.indices, draws.values.to(args.dtype), strict=True))
            timer = timing.eager if backward or args.eager else timing.on_device
            times = {}
            for name, layer in {"bnb_ops": ours, "dense": dense}.items():
                call = partial(timing.forward_and_backward, layer) if backward else layer
                times[name] = timer([partial(call, x, *routing) for routing in routings], args.device)
            reached = sum(len(routes.unique()) for routes, _ in routings) / len(routings)
            flops = 6 * tokens * args.top * width * hidden
            times["floor"] = floor.product(int(reached * expert_bytes), flops, args.device, args.dtype) * (1 + backward)
            table.add({"width×hidden": f"{width}×{hidden}", "tokens": tokens} | versus(times, "dense"))
    return table
