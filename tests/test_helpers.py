"""The maps and utilities, beside bitsandbytes' own."""

import pytest
import torch

import bnb_ops
from bnb_ops import functional as F
from support import error


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", [3, 4, 8])
def test_linear_and_float_maps(peer, signed, bits):
    for add_zero in (False, True):
        expected = peer.functional.create_linear_map(signed, bits, add_zero).sort().values
        assert torch.equal(F.create_linear_map(signed, bits, add_zero), expected)
    for exponent in range(1, min(bits - signed, 5) + 1):
        layout = (signed, exponent, bits - signed - exponent, bits)
        assert torch.equal(F.create_fp8_map(*layout), peer.functional.create_fp8_map(*layout))
    with pytest.raises(ValueError, match="must add up"):
        F.create_fp8_map(signed, bits, 1, bits)


def test_the_normal_map_is_nf4():
    assert torch.equal(F.create_normal_map().unique(), F.get_4bit_type("nf4"))
    symmetric = F.create_normal_map(0.9, use_extra_value=False)
    assert torch.equal(symmetric, -symmetric.flip(0))


@pytest.mark.parametrize("options", [{}, {"topk": 3}, {"reduction_dim": 1, "zscore": 1.0}])
def test_outlier_dims(peer, options):
    weight = torch.randn(64, 256)
    weight[:, [7, 90]] *= 20
    found = bnb_ops.utils.find_outlier_dims(weight, **options)
    assert len(found) > 0
    assert torch.equal(found, peer.utils.find_outlier_dims(weight, **options))


def test_replace_linear_keeps_the_weights(device):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(128, 64)), torch.nn.Linear(64, 32, bias=False))
    x = torch.randn(16, 128)
    expected = model(x)
    bnb_ops.utils.replace_linear(model, bnb_ops.nn.LinearNF4, skip_modules=["1"], copy_weights=True).to(device)
    assert model[0][0].weight.dtype == torch.uint8
    assert type(model[1]) is torch.nn.Linear
    assert error(model(x.to(device)).cpu(), expected) < 0.15
