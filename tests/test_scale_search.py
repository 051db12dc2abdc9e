"""Scales chosen for the least error, in the ordinary format."""

import bitsandbytes
import pytest
import torch

import bnb_ops
import reference
from bnb_ops import functional as F
from support import BLOCKSIZES, error


def squared_errors(weight, scale_search, **settings):
    packed, state = F.quantize_4bit(weight, scale_search=scale_search, **settings)
    return (reference.dequantize_4bit(packed, state).double() - weight.cpu()).square()


@pytest.mark.parametrize("nested", [False, True])
def test_gaussian_weights_lose_17_percent_less(capped, nested):
    weight = torch.randn(256, 1024, device=capped) * 0.02
    plain, searched = (squared_errors(weight, s, quant_type="nf4", compress_statistics=nested) for s in (False, True))
    assert searched.sum() < 0.83 * plain.sum()


@pytest.mark.parametrize("blocksize", BLOCKSIZES)
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_no_block_gets_worse(capped, blocksize, quant_type):
    count = 9 * blocksize + 13
    weight = torch.distributions.StudentT(3).sample((count,)).to(capped, torch.float16)
    plain, searched = (
        torch.nn.functional.pad(errors, (0, -count % blocksize)).view(-1, blocksize).sum(1)
        for errors in (squared_errors(weight, s, quant_type=quant_type, blocksize=blocksize) for s in (False, True))
    )
    assert (searched <= plain * (1 + 1e-4)).all()
    assert searched.sum() < 0.99 * plain.sum()


def test_zeros_stay_zeros_and_nan_stays_local(capped):
    weight = torch.randn(5, 64, device=capped, dtype=torch.float16)
    weight[0], weight[1, 3], weight[2, 5] = 0, torch.nan, 65504
    decoded = F.dequantize_4bit(*F.quantize_nf4(weight, scale_search=True))
    assert not decoded[0].any()
    assert decoded[1].isnan().all()
    assert decoded[2, 5] == 65504
    assert error(decoded[3:], weight[3:]) < 0.12


def test_bitsandbytes_decodes_a_searched_parameter(device):
    weight = bnb_ops.nn.Params4bit(torch.randn(64, 256), quant_type="nf4", scale_search=True).to(device)
    assert (reference.scales(weight.quant_state) < 0).any()
    state = bitsandbytes.functional.QuantState.from_dict(weight.quant_state.as_dict(packed=True), device)
    theirs = bitsandbytes.functional.dequantize_4bit(weight.data, state)
    assert error(theirs, F.dequantize_4bit(weight.data, weight.quant_state)) < 1e-6
