"""Against what bitsandbytes wrote on an H100."""

import pytest
import torch

import reference
from bnb_ops import functional as F
from support import same_bits, vectors

CASES_4BIT = [
    "nf4-bf16-b64-nested",
    "nf4-bf16-b64-plain",
    "nf4-fp16-b128-nested",
    "nf4-fp32-b32-plain",
    "fp4-bf16-b64-nested",
    "fp4-bf16-b64-plain",
    "fp4-fp16-b4096-nested",
]


def statistics(case):
    return {key: value for key, value in case.items() if key.startswith("weight.")}


def test_dynamic_maps():
    maps = vectors("maps")
    assert same_bits(F.create_dynamic_map(), maps["signed"])
    assert same_bits(F.create_dynamic_map(signed=False), maps["unsigned"])


@pytest.mark.parametrize("name", CASES_4BIT)
def test_stored_weights_decode_bit_for_bit(capped, name):
    case = vectors(name, capped)
    state = F.QuantState.from_dict(statistics(case), capped)
    assert same_bits(F.dequantize_4bit(case["weight"], state), case["decoded"])


@pytest.mark.parametrize("name", CASES_4BIT)
def test_a_loaded_state_saves_the_same_bytes(name):
    stored = statistics(vectors(name))
    saved = F.QuantState.from_dict(stored, "cpu").as_dict(packed=True)
    assert {f"weight.{key}" for key in saved} == set(stored)
    assert all(same_bits(value, stored[f"weight.{key}"]) for key, value in saved.items())


@pytest.mark.parametrize("name", CASES_4BIT)
def test_quantizing_gives_the_stored_codes(capped, name):
    case = vectors(name, capped)
    stored = F.QuantState.from_dict(statistics(case), capped)
    kind = stored.quant_type
    packed, state = F.quantize_4bit(
        case["input"], blocksize=stored.blocksize, compress_statistics=stored.nested, quant_type=kind
    )

    unit, absmax = reference.normalize(case["input"], stored.blocksize)
    ours, theirs = (reference.unpack(codes)[: len(unit)] for codes in (packed, case["weight"]))
    zero_block = unit.isnan()
    assert (reference.VALUES[kind][ours[zero_block]] == 0).all()
    # Their reciprocal is approximate, so either neighbour is right within 1e-6 of a cut.
    either = [reference.encode_4bit(unit * factor, kind) for factor in (1 - 1e-6, 1 + 1e-6)]
    on_a_cut = ((ours == either[0]) & (theirs == either[1])) | ((ours == either[1]) & (theirs == either[0]))
    assert ((ours == theirs) | zero_block | on_a_cut).all()
    assert same_bits(state.code, stored.code)

    if not stored.nested:
        assert same_bits(state.absmax, stored.absmax)
        return
    assert abs(state.offset.view(torch.int32) - stored.offset.view(torch.int32)) <= 1
    codes, inner = F.quantize_blockwise(absmax.to(capped) - stored.offset, blocksize=256)
    assert same_bits(codes, stored.absmax)
    assert same_bits(inner.absmax, stored.state2.absmax)
    assert same_bits(inner.code, stored.state2.code)


@pytest.mark.parametrize("blocksize", [256, 4096])
def test_blockwise(capped, blocksize):
    case = vectors(f"blockwise-b{blocksize}", capped)
    codes, state = F.quantize_blockwise(case["input"], blocksize=blocksize)
    assert same_bits(codes, case["codes"])
    assert same_bits(state.absmax, case["absmax"])
    assert same_bits(state.code, case["code"])
    assert same_bits(F.dequantize_blockwise(codes, state), case["decoded"])
