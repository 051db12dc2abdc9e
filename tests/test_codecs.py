"""Quantizing and dequantizing, bit for bit against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from bnb_ops import functional as F
from support import BLOCKSIZES, FLOATS, error, misaligned, same_bits

shapes = st.lists(st.integers(1, 45), min_size=0, max_size=3) | st.tuples(st.integers(4000, 70000))
layouts = st.sampled_from([lambda t: t, misaligned, lambda t: t.transpose(0, -1).contiguous().transpose(0, -1)])
quant_types = st.sampled_from(["nf4", "fp4"])


def check_nesting(state, absmax):
    torch.testing.assert_close(state.offset.cpu(), absmax.mean(), rtol=1e-6, atol=0)
    codes, inner = reference.quantize_blockwise(absmax - state.offset.cpu(), state.state2.code, state.state2.blocksize)
    assert same_bits(state.absmax, codes)
    assert same_bits(state.state2.absmax, inner)


@given(shapes, st.sampled_from(FLOATS), st.sampled_from(BLOCKSIZES), quant_types, st.booleans(), layouts)
def test_4bit(capped, shape, dtype, blocksize, quant_type, nested, layout):
    weight = layout(torch.randn(shape, device=capped).to(dtype))
    packed, state = F.quantize_4bit(weight, blocksize=blocksize, compress_statistics=nested, quant_type=quant_type)
    codes, absmax = reference.quantize_4bit(weight, blocksize, quant_type)
    assert same_bits(packed, codes)
    if nested:
        check_nesting(state, absmax)
    else:
        assert same_bits(state.absmax, absmax)
    assert same_bits(F.dequantize_4bit(layout(packed), state), reference.dequantize_4bit(packed, state).to(dtype))


@given(shapes, st.sampled_from(FLOATS), st.sampled_from(BLOCKSIZES), st.booleans(), st.booleans(), layouts)
def test_blockwise(capped, shape, dtype, blocksize, signed, nested, layout):
    code = F.create_dynamic_map(signed)
    values = torch.randn(shape, device=capped) * 10 ** (-5 * torch.rand(shape, device=capped))
    values = layout(values.to(dtype).masked_fill(values.to(dtype) == 0, 1))
    codes, state = F.quantize_blockwise(values, code, blocksize=blocksize, nested=nested)
    expected, absmax = reference.quantize_blockwise(values, code, blocksize)
    assert same_bits(codes, expected)
    if nested:
        check_nesting(state, absmax)
    else:
        assert same_bits(state.absmax, absmax)
    assert same_bits(
        F.dequantize_blockwise(layout(codes), state), reference.dequantize_blockwise(codes, state).to(dtype)
    )


def around(cuts):
    """A block whose absmax is 1, holding each cut and its two neighbours."""
    one = torch.ones(1)
    return torch.cat([one, cuts, cuts.nextafter(one), cuts.nextafter(-one), torch.linspace(-1, 1, 2001)])


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_4bit_ties(capped, quant_type):
    values = around(torch.cat([reference.NF4_CUTS, reference.FP4_CUTS, -reference.FP4_CUTS, torch.tensor([0.0, -0.0])]))
    packed, _ = F.quantize_4bit(values.to(capped), blocksize=4096, quant_type=quant_type)
    assert same_bits(packed, reference.quantize_4bit(values, 4096, quant_type)[0])


@pytest.mark.parametrize(
    "code",
    [F.create_dynamic_map(), F.create_dynamic_map(False), torch.linspace(-1, 1, 256), F.create_dynamic_map(True, 3, 5)],
    ids=["signed", "unsigned", "linear", "padded"],
)
@pytest.mark.parametrize("copies", [1, 520])
def test_blockwise_ties_go_to_the_even_index(capped, code, copies):
    values = around((code[1:] + code[:-1]) / 2)
    values = torch.cat([values, torch.zeros(4096 - len(values))])
    # A large input takes another search on the GPU, which a zero block and a NaN make it leave.
    values = torch.cat([values.repeat(copies), torch.zeros(4096), torch.tensor([1, torch.nan])])
    codes, _ = F.quantize_blockwise(values.to(capped), code)
    assert torch.equal(code[codes.cpu().long()], code[reference.quantize_blockwise(values, code, 4096)[0].long()])


@pytest.mark.parametrize("tiny", [0, 1e-42])
def test_zero_blocks_stay_zero_under_nested_scales(capped, tiny):
    weight = torch.randn(64, 256, device=capped)
    weight[1] = 0
    weight[1, ::2] = tiny
    assert not F.dequantize_4bit(*F.quantize_nf4(weight, compress_statistics=True))[1].any()
    assert not F.dequantize_blockwise(*F.quantize_blockwise(weight, blocksize=64, nested=True))[1].any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("nested", [False, True])
def test_a_non_finite_weight_stays_visible_and_local(capped, poison, dtype, nested):
    weight = torch.randn(256, 256, device=capped, dtype=dtype)
    weight[0, 70] = poison
    for decoded in (
        F.dequantize_4bit(*F.quantize_nf4(weight, compress_statistics=nested)),
        F.dequantize_blockwise(*F.quantize_blockwise(weight, blocksize=64, nested=nested)),
    ):
        assert not decoded[0, 70].isfinite()
        assert error(decoded[64:], weight[64:]) < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("magnitude", [1e-39, 1e-7, 1e-5, 3e4])
def test_decoding_rounds_like_torch_at_the_ends_of_the_range(capped, dtype, magnitude):
    packed, state = F.quantize_nf4(torch.randn(4099, device=capped))
    state.absmax *= magnitude
    state.dtype = dtype
    assert same_bits(F.dequantize_4bit(packed, state), reference.dequantize_4bit(packed, state).to(dtype))


@pytest.mark.parametrize("shape", [(0,), (3, 0), (2, 1), (256,), (6, 96)])
@pytest.mark.parametrize("nested", [False, True])
def test_the_stored_shape_comes_back(device, shape, nested):
    weight = torch.randn(shape, device=device)
    torch.testing.assert_close(
        F.dequantize_4bit(*F.quantize_nf4(weight, compress_statistics=nested)), weight, atol=0.7, rtol=0
    )
    assert F.dequantize_blockwise(*F.quantize_blockwise(weight, nested=nested)).shape == shape


def test_transposed_bytes_decode_transposed(device):
    packed, state = F.quantize_fp4(torch.randn(8, 64, device=device))
    assert torch.equal(F.dequantize_fp4(packed.t(), state), F.dequantize_fp4(packed, state).t())


@pytest.mark.parametrize("storage", FLOATS)
def test_quant_storage_relabels_the_bytes(device, storage):
    weight = torch.randn(8, 64, device=device)
    packed, state = F.quantize_nf4(weight, quant_storage=storage)
    assert packed.shape == (256 // storage.itemsize, 1)
    assert same_bits(packed.view(-1).view(torch.uint8), F.quantize_nf4(weight)[0].view(-1))
    assert error(F.dequantize_4bit(packed, state), weight) < 0.1


@pytest.mark.parametrize("storage", FLOATS)
@pytest.mark.parametrize("count", [1, 6, 65, 195])
def test_quant_storage_is_padded_as_in_bitsandbytes(device, storage, count):
    weight = torch.randn(count)
    theirs, their_state = pytest.importorskip("bitsandbytes").functional.quantize_nf4(weight, quant_storage=storage)
    packed, state = F.quantize_nf4(weight.to(device), quant_storage=storage)
    assert (packed.shape, packed.dtype) == (theirs.shape, storage)
    assert not packed.view(-1).view(torch.uint8)[(count + 1) // 2 :].any()
    expected = F.dequantize_4bit(*F.quantize_nf4(weight.to(device)))
    assert same_bits(F.dequantize_4bit(packed, state), expected)
    loaded = F.QuantState.from_dict(their_state.as_dict(packed=True), device)
    assert same_bits(F.dequantize_4bit(theirs.to(device), loaded), expected)
    with pytest.raises(RuntimeError, match="are needed for a weight"):
        F.dequantize_4bit(torch.cat([packed, packed[:1]]), state)


def test_preallocated_results(device):
    weight = torch.randn(8, 64, device=device)
    out, absmax = torch.empty(256, 1, dtype=torch.uint8, device=device), weight.new_empty(8)
    packed, state = F.quantize_nf4(weight, absmax, out)
    assert packed is out
    assert state.absmax is absmax
    decoded = torch.empty_like(weight)
    assert F.dequantize_nf4(packed, absmax=absmax, out=decoded) is decoded
    assert torch.equal(decoded, F.dequantize_4bit(*F.quantize_nf4(weight)))
    with pytest.raises(ValueError, match=r"absmax is .*\[7\], but the result is .*\[8\]"):
        F.quantize_nf4(-weight, absmax[:7], out)
    assert torch.equal(decoded, F.dequantize_4bit(out, state))
