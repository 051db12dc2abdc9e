"""Runs every kernel once on ragged sizes, for a sanitizer to watch. docs/development.md has the commands."""

import argparse
import itertools

import torch

import bnb_ops
from bnb_ops import functional as F
from bnb_ops._native import kernels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device")
parser.add_argument("levels", nargs="*")
parser.add_argument("--without-cublas", action="store_true", help="racecheck reports races in cuBLAS's own kernels")
args = parser.parse_args()
device = args.device
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def codecs():
    for dtype, blocksize, count in zip(FLOATS, (32, 512, 4096), (20_001, 16_384, 2**21 + 77), strict=True):
        values = randn(count, dtype=dtype)
        F.dequantize_4bit(*F.quantize_nf4(values, blocksize=blocksize, compress_statistics=True))
        F.dequantize_4bit(*F.quantize_fp4(values[1:], blocksize=blocksize))
        F.quantize_nf4(values[:20_001], blocksize=blocksize, scale_search=True)
        F.dequantize_blockwise(*F.quantize_blockwise(values, blocksize=blocksize))
    for dtype, (rows, columns) in itertools.product(FLOATS, ((77, 3), (301, 1027), (5, 4096), (70, 33_003))):
        F.int8_double_quant(randn(rows, columns, dtype=dtype))
        F.int8_double_quant(randn(rows * columns + 1, dtype=dtype)[1:].view(rows, columns))
    for kind, width in itertools.product((bnb_ops.nn.EmbeddingNF4, bnb_ops.nn.Embedding8bit), (75, 2048)):
        kind(9, width).to(device)(torch.tensor([8, 0, 3, 8, 1], device=device))


def products_4bit(most_rows):
    for n, k, nested, dtype in [
        (264, 1120, True, FLOATS[0]),
        (8456, 576, False, FLOATS[1]),
        (2301, 1024, True, FLOATS[0]),
        (35, 200, True, FLOATS[2]),
        (135, 192, True, FLOATS[0]),
        (301, 203, False, FLOATS[2]),
        (2801, 3001, True, FLOATS[1]),
        (8203, 1031, False, FLOATS[0]),
    ]:
        packed, state = F.quantize_nf4(randn(n, k), compress_statistics=nested)
        most_ragged = (30 if n > 1000 else 7) if args.without_cublas else 64
        for m in (1, 2, 7, 15, 30, 45, 60, 90, 120, 140, 180, 250):
            if m <= (128 if dtype == torch.float32 else most_ragged if k % 32 else most_rows):
                bnb_ops.matmul_4bit(randn(m, k, dtype=dtype), packed, state, bias=randn(n, dtype=dtype))
    for blocksize, k, m in itertools.product((32, 256), (32, 67, 127, 8255), (1, 4, 9, 135)):
        if m < 10 or not args.without_cublas:
            weight = F.quantize_nf4(randn(33, k), blocksize=blocksize, compress_statistics=True)
            bnb_ops.matmul_4bit(randn(m, k), *weight)


def grouped_products():
    for (n, k), dtype in zip(((137, 608), (24, 2304), (35, 75), (1541, 131)), (*FLOATS, FLOATS[0]), strict=True):
        weight = F.quantize_nf4(randn(3, n, k), compress_statistics=True)
        int8 = torch.ops.bnb.quantize_int8(randn(3, n, k))[:2]
        for tokens in (1, 7, 30, 90, 200, 1100):
            routes = torch.randint(-1, 4, (tokens, 2), device=device)
            x = randn(tokens, 1, k, dtype=dtype).requires_grad_()
            F.grouped_linear_4bit(x, routes, *weight).sum().backward()
            torch.ops.bnb.grouped_linear_int8(x, routes, *int8).sum().backward()


def products_int8(most_rows):
    for (n, k), dtype in zip(((264, 1104), (4304, 144), (35, 75)), FLOATS, strict=True):
        codes, absmax, _ = F.int8_vectorwise_quant(randn(n, k), threshold=3.5)
        F.int8_linear_matmul(codes[:9], codes)
        F.int8_vectorwise_dequant(codes, absmax)
        F.int8_mm_dequant(codes.int(), absmax, randn(k).float(), bias=randn(k))
        for m in (1, 3, 7, 15, 30, 45, 60, 90, 120, 140, 180, 500):
            if m <= most_rows:
                torch.ops.bnb.linear_int8(randn(m, k, dtype=dtype), codes, absmax, 3.0, randn(n, dtype=dtype))


def around_torchs_gemms():
    for m, n, k in ((70, 264, 1104), (301, 267, 1107)):
        x = randn(m * k + 1)[1:].view(m, k).requires_grad_()
        bnb_ops.matmul_4bit(x, *F.quantize_nf4(randn(n, k)), bias=randn(n)).sum().backward()
        bnb_ops.matmul(x, randn(n, k), threshold=3.0).sum().backward()


def optimizers():
    for name, bits in itertools.product(("LAMB", "AdEMAMix", "Lion", "LARS", "RMSprop", "Adagrad"), (8, 32)):
        params = [
            torch.nn.Parameter(randn(n, dtype=dtype)[n % 2 :])
            for n, dtype in zip((9001, 4608, 5000), FLOATS, strict=True)
        ]
        for parameter in params:
            parameter.grad = parameter.detach().clone()
        more = {"momentum": 0.9} if name == "LARS" else {}
        getattr(bnb_ops.optim, name)(params, lr=0.1, optim_bits=bits, stochastic_rounding=True, **more).step()


backend = kernels[args.device]
for level in args.levels or backend.levels[: backend.levels.index(backend.level()) + 1]:
    backend.cap(level)
    codecs()
    optimizers()
    # Past these rows some levels call cuBLAS.
    most_rows = 32 if level in ("sm75", "sm80") else 500
    products_4bit(most_rows)
    products_int8(most_rows)
    grouped_products()
    if not args.without_cublas:
        around_torchs_gemms()
    torch.zeros((), device=device).item()
    print(f"{level}: done", flush=True)
