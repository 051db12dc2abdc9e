"""Times bnb_ops beside bitsandbytes, dense layers and the hardware's floor. docs/benchmarks.md has the method."""

import argparse
import json
import logging
import warnings
from functools import partial
from pathlib import Path

import torch

from benchmarks import (
    codecs,
    experts,
    hugging_face,
    int4_peers,
    layers_4bit,
    layers_int8,
    model,
    optimizers,
    quality,
    sweep,
    sweep_models,
)
from bnb_ops._native import kernels

# Each suite, with its row counts on a GPU and on a CPU.
SUITES = {
    "4bit": (layers_4bit.forward, [1, 4, 16, 32, 64, 128, 512, 4096], [1, 4, 16, 128]),
    "4bit-training": (layers_4bit.training, [512, 4096], [128]),
    "4bit-host": (layers_4bit.host_cost, [1, 16, 128], [1]),
    "int8": (layers_int8.forward, [1, 16, 128, 512, 4096], [1, 16, 128]),
    "model": (model.generation, [1, 16], [1]),
    "hugging-face": (hugging_face.whole_jobs, [512, 4096], [128]),
    "experts": (experts.forward, [1, 8, 32, 128, 512, 4096], [1, 8, 128]),
    "experts-training": (partial(experts.forward, backward=True), [512, 4096], [128]),
    "quality": (quality.quality, [32], [32]),
    "sweep": (sweep.sweep, [], []),
    "sweep-hugging-face": (sweep_models.sweep, [], []),
    "adamw": (optimizers.adamw, [], []),
    "optimizers": (optimizers.every_rule, [], []),
    "codecs": (codecs.codecs, [], []),
}
SHAPES = {"cuda": [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)], "cpu": [(14336, 4096)]}


def parse(argv: list[str] | None) -> argparse.Namespace:
    def dtype(name: str) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[name]

    parser = argparse.ArgumentParser(prog="benchmark", description=__doc__)
    parser.add_argument("suite", nargs="?", default="4bit", choices=SUITES)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=SHAPES)
    parser.add_argument("--shapes", nargs="+", type=lambda text: tuple(map(int, text.split("x"))), metavar="NxK")
    parser.add_argument("--rows", nargs="+", type=int)
    parser.add_argument("--dtype", type=dtype, default=torch.bfloat16, metavar="bf16|fp16|fp32")
    parser.add_argument("--compute-dtype", type=dtype, metavar="bf16|fp16|fp32")
    parser.add_argument("--quant-type", default="nf4", choices=["nf4", "fp4"])
    parser.add_argument("--blocksize", type=int, default=64)
    parser.add_argument("--plain", action="store_true", help="scales that are not nested")
    parser.add_argument("--outliers", type=int, default=8, help="outlier columns, for int8")
    parser.add_argument("--experts", type=int, default=128, help="their --shapes are width by hidden size")
    parser.add_argument("--top", type=int, default=8, help="experts to a token")
    parser.add_argument("--int8", action="store_true", help="experts in 8 bits")
    parser.add_argument("--models", nargs="+", help="Hugging Face names, for quality")
    parser.add_argument("--draws", type=int, default=60, help="shapes, for the sweeps")
    parser.add_argument("--only", help="part of a case's name, for sweep")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--eager", action="store_true", help="wall time, without a CUDA graph")
    parser.add_argument("--peers", nargs="+", default=[], choices=int4_peers.PEERS)
    parser.add_argument("--level", help="cap the kernels, as in avx2 or sm80")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--json", type=Path, help="also write the rows here")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    # The peer warns at every int8 call in bf16.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="bitsandbytes")
    suite, gpu_rows, cpu_rows = SUITES[args.suite]
    args.rows = args.rows or (gpu_rows if args.device == "cuda" else cpu_rows)
    args.shapes = args.shapes or ([(768, 2048)] if args.suite.startswith("experts") else SHAPES[args.device])
    backend = kernels[args.device]
    backend.cap(args.level or backend.levels[-1])
    if args.threads:
        torch.set_num_threads(args.threads)
    machine = torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}, {backend.level()} kernels, torch {torch.__version__}, {args.dtype}")
    table = suite(args)
    if args.json:
        args.json.write_text(json.dumps(table.rows))


if __name__ == "__main__":
    main()
