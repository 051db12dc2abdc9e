import pytest
import torch

from bnb_ops import functional as F
from bnb_ops.utils import pack_dict_to_tensor, unpack_tensor_to_dict

SETTINGS = "quant_state.bitsandbytes__nf4"


@pytest.fixture
def state():
    return F.quantize_nf4(torch.randn(80, 256, dtype=torch.bfloat16), compress_statistics=True)[1]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("prefix", ["", "weight.", "model.layers.0.weight."])
def test_round_trip_leaves_the_callers_dict_alone(state, packed, prefix):
    stored = {prefix + key: value for key, value in state.as_dict(packed).items()}
    before = dict(stored)
    assert F.QuantState.from_dict(stored, "cpu") == state
    assert stored.keys() == before.keys()
    assert all(stored[key] is value for key, value in before.items())


def test_indexing_and_equality(state):
    assert state[1:4] == [(80, 256), torch.bfloat16, 64]
    assert state[4][1] is state.state2
    other = state.moved("cpu", clone=True)
    other.state2.absmax[0] += 1
    assert other != state


def test_to_moves_every_tensor_in_place(state):
    state.to("meta")
    assert all(t.is_meta for t in (state.absmax, state.code, state.offset, state.state2.absmax, state.state2.code))


def test_scales_that_were_cast_load_as_float32(state):
    stored = state.as_dict(packed=True)
    stored["nested_absmax"] = stored["nested_absmax"].half()
    assert F.QuantState.from_dict(stored, "cpu").state2.absmax.dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "load"}, "'dtype' must be one of"),
        ({"shape": [80, -256]}, "shape cannot be"),
        ({"shape": [2**70]}, "shape cannot be"),
        ({"blocksize": "64"}, "'blocksize' cannot be a str"),
        ({"nested_offset": None}, "'nested_offset' cannot be a NoneType"),
    ],
)
def test_bad_settings_are_named(state, change, message):
    stored = state.as_dict(packed=True)
    stored[SETTINGS] = pack_dict_to_tensor(unpack_tensor_to_dict(stored[SETTINGS]) | change)
    with pytest.raises(ValueError, match=message):
        F.QuantState.from_dict(stored, "cpu")


def test_missing_and_truncated_entries_are_named(state):
    stored = state.as_dict(packed=True)
    with pytest.raises(ValueError, match="JSON is damaged"):
        F.QuantState.from_dict(stored | {SETTINGS: stored[SETTINGS][:40]}, "cpu")
    del stored["nested_quant_map"]
    with pytest.raises(ValueError, match="has no 'nested_quant_map'"):
        F.QuantState.from_dict(stored, "cpu")
