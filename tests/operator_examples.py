"""Valid arguments for each operator that computes something."""

import torch

from bnb_ops import functional as F

ops = torch.ops.bnb


def weight_arguments(device, nested=True):
    packed, state = F.quantize_nf4(torch.randn(48, 128, device=device), compress_statistics=nested)
    names = ("nested_absmax", "nested_map", "offset")
    return {
        "packed": packed,
        "absmax": state.absmax,
        "n": 48,
        "k": 128,
        "blocksize": 64,
        "quant_type": "nf4",
        **dict(zip(names, state.nested_arguments(256), strict=True)),
    }


def examples(device, nested):
    weight = weight_arguments(device, nested)
    stored = {name: value for name, value in weight.items() if name not in ("n", "k")}
    code = F.create_dynamic_map().to(device)
    values = torch.randn(5, 77, device=device, dtype=torch.bfloat16)
    codes, absmax, *nesting = ops.quantize_blockwise(values, code, 64, code if nested else None)

    int8 = ops.quantize_int8(values)[:2]
    int8_stack = ops.quantize_int8(torch.randn(3, 16, 32, device=device))[:2]
    routes, stack = torch.tensor([[2, 0], [2, 2]], device=device), weight | {"experts": 3, "n": 16}

    def tracked(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    def state(size, dtype):
        return [torch.ones(size, device=device, dtype=dtype) for _ in range(2)]

    moments = [
        state(300, torch.uint8),
        state(300, torch.uint8),
        state(2, torch.float),
        state(2, torch.float),
        code,
        code.abs().sort().values,
    ]
    if not nested:
        moments = [state(300, torch.float), state(300, torch.float), [], [], None, None]
    stepped = state(300, torch.bfloat16), state(300, torch.bfloat16), state((), torch.long)

    return {
        "optimizer_step": ((*stepped, *moments, "adam", 0.1, [0.9, 0.99], 1e-8, 0.0), {"max_unorm": 0.5}),
        "quantize_4bit": ((values, 64, "fp4", weight["nested_map"]), {}),
        "quantize_blockwise": ((values, code, 64, weight["nested_map"]), {}),
        "dequantize_4bit": ((), {**stored, "shape": [2, 24, 128], "dtype": torch.float16}),
        "dequantize_blockwise": (
            (codes, absmax, code, 64, torch.float32, *((nesting[0], code, nesting[1]) if nested else ())),
            {},
        ),
        "linear_4bit": ((tracked(2, 3, 128),), {**weight, "bias": tracked(48)}),
        "embedding_4bit": ((torch.tensor([[3, 47, 3]], device=device),), {**weight, "dtype": torch.float16}),
        "embedding_int8": ((torch.tensor([[3, 0, 3]], device=device), *int8, torch.float16), {}),
        "quantize_int8": ((values, 2.0), {}),
        "quantize_int8_columns": ((values, 2.0), {}),
        "dequantize_int8": ((*int8, torch.float16), {}),
        "matmul_int8": ((int8[0][:3], int8[0]), {}),
        "dequantize_sums": ((int8[0].int(), int8[1], code[:77], torch.float16, code[:77] if nested else None), {}),
        "linear_int8": ((tracked(2, 3, 77), *int8, 2.0, tracked(5), tracked(5, 77) if nested else None), {}),
        "grouped_linear_4bit": ((tracked(2, 1, 128), routes), stack),
        "grouped_linear_4bit_transposed": ((tracked(2, 2, 16), routes), stack),
        "grouped_linear_int8": ((tracked(2, 1, 32), routes, *int8_stack, 2.0), {}),
        "grouped_linear_int8_transposed": ((tracked(2, 2, 16), routes, *int8_stack), {}),
        "linear_4bit_transposed": ((tracked(3, 48),), weight),
    }


NAMES = sorted(examples("cpu", False))
