"""Randomly drawn Llamas through transformers and peft, the worst against bitsandbytes first."""

import argparse
import gc
import logging
import random
import time
import warnings
from functools import partial

import torch

from benchmarks import hugging_face, timing
from benchmarks.draws import Settings, changed, draw_settings, peer_time
from benchmarks.report import Table, ranked, versus

HEAD = 64


def _quantization(draw: random.Random, s: Settings) -> tuple[str, dict]:
    if draw.random() < 0.3:
        return "int8", {"load_in_8bit": True}
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": s.quant_type, "bnb_4bit_use_double_quant": not s.plain}
    if draw.random() < 0.3:
        return f"{s.quant_type}, default compute dtype", settings
    return s.quant_type, settings | {"bnb_4bit_compute_dtype": s.dtype}


def _measure(library: str, args: argparse.Namespace, together, turn) -> list[tuple[dict, float | None]]:
    from transformers import LlamaConfig

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    draw, figures = random.Random(args.seed), []

    for _ in range(args.draws):
        s = draw_settings(draw, args)
        heads = s.k // HEAD // 2
        s = changed(s, k=heads * HEAD)
        sizes = {"hidden_size": s.k, "intermediate_size": s.n, "num_attention_heads": heads}
        name, quantization = _quantization(draw, s)
        config = LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=1024)
        load = hugging_face.loader(config, args.device, s.dtype, quantization)
        # In eval(), bitsandbytes' CPU layer computes in bf16 whatever it is given.
        model = load().train(args.device == "cpu" and s.dtype != torch.bfloat16)
        tokens = torch.randint(1000, (1, s.m), device=args.device)
        jobs = {
            "load": load,
            "forward": partial(torch.no_grad()(model), tokens),
            "LoRA step": partial(hugging_face.trainer(load(), autocast=False), tokens),
        }
        row = {"tokens": s.m, "width×hidden": f"{s.n}×{s.k}", "format": f"{str(s.dtype)[6:]} {name}"}
        for job, call in jobs.items():
            measure = partial(timing.eager, [call], args.device, 0.15)
            together.wait()
            with turn:
                gc.collect()
                time.sleep(0.3 * (args.device == "cpu"))  # the other process's threads spin for a while
                taken = measure() if library == "bnb_ops" else peer_time(measure, s, job != "load" and name != "int8")
            together.wait()
            figures.append(({"job": job} | row, taken))
    return figures


def sweep(args: argparse.Namespace) -> Table:
    pairs = zip(*hugging_face.under_each(("bnb_ops", "bitsandbytes"), _measure, args), strict=True)
    rows = [row | versus({"bnb_ops": ours, "bitsandbytes": peer}, "bitsandbytes") for (row, ours), (_, peer) in pairs]
    return ranked("Random one-layer Llamas, µs", rows)
