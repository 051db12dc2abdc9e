"""The formats of docs/formats.md in plain PyTorch, on the CPU, sharing nothing with the kernels."""

import torch

NF4 = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0]
NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
FP4 = [0.0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
VALUES = {"nf4": torch.tensor(NF4), "fp4": torch.tensor(FP4 + [-value for value in FP4])}
NF4_CUTS = ((VALUES["nf4"][1:].double() + VALUES["nf4"][:-1]) / 2).float()
FP4_CUTS = torch.tensor([0.00260417, 0.0859375, 0.20833333, 0.29166667, 0.4166667, 0.583333, 0.8333333])


def spread(per_block, blocksize, count):
    return per_block.flatten().repeat_interleave(blocksize)[:count]


def normalize(tensor, blocksize):
    flat = tensor.detach().cpu().float().flatten()
    absmax = torch.nn.functional.pad(flat, (0, -len(flat) % blocksize)).view(-1, blocksize).abs().amax(1)
    return flat * spread(1 / absmax, blocksize, len(flat)), absmax


def unpack(packed):
    raw = packed.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.stack([raw >> 4, raw & 15], 1).flatten().long()


def encode_4bit(unit, quant_type):
    unit = unit.nan_to_num(0)
    if quant_type == "nf4":
        return torch.bucketize(unit, NF4_CUTS)
    return torch.tensor([0, 1, 6, 7, 4, 5, 2, 3])[torch.bucketize(unit.abs(), FP4_CUTS)] + 8 * (unit < 0)


def quantize_4bit(tensor, blocksize, quant_type):
    unit, absmax = normalize(tensor, blocksize)
    codes = encode_4bit(torch.nn.functional.pad(unit, (0, len(unit) % 2)), quant_type)
    return (codes[::2] * 16 + codes[1::2]).to(torch.uint8).view(-1, 1), absmax


def quantize_blockwise(tensor, code, blocksize):
    unit, absmax = normalize(tensor, blocksize)
    midpoints = (code[1:] + code[:-1]).cpu() / 2
    below, above = torch.bucketize(unit, midpoints), torch.bucketize(unit, midpoints, right=True)
    codes = torch.where(below % 2 == 0, below, above).masked_fill(unit.isnan(), 0)
    return codes.to(torch.uint8).view(tensor.shape), absmax


def scales(state):
    if not state.nested:
        return state.absmax.cpu()
    return dequantize_blockwise(state.absmax, state.state2) + state.offset.cpu()


def dequantize_blockwise(codes, state):
    return state.code.cpu().flatten()[codes.cpu().long()] * spread(scales(state), state.blocksize, codes.numel()).view(
        codes.shape
    )


def dequantize_4bit(packed, state):
    count = state.shape.numel()
    values = VALUES[state.quant_type][unpack(packed)[:count]]
    return (values * spread(scales(state), state.blocksize, count)).view(state.shape)


def quantize_int8(matrix, threshold=0.0):
    values = matrix.detach().float()
    outliers = values.abs() >= (threshold or torch.nan)
    absmax = values.abs().masked_fill(outliers, 0).amax(1)
    multiplier = torch.where(absmax > 0, torch.full_like(absmax, 127) / absmax, 0)
    codes = (values * multiplier[:, None]).round().masked_fill(outliers.any(0), 0)
    return codes.to(torch.int8), absmax, outliers.any(0)


def linear_int8(x, weight, weight_absmax, threshold, bias=None):
    codes, absmax, outliers = quantize_int8(x, threshold)
    seen = torch.where(outliers, x.double(), codes.double() * absmax.double()[:, None] / 127)
    return seen @ (weight.double() * weight_absmax.double()[:, None] / 127).t() + (0 if bias is None else bias.double())
