"""Linear8bitLt and Int8Params as a module and a parameter."""

import copy
import pickle

import pytest
import torch

from bnb_ops import functional as F
from bnb_ops.nn import Int8Params, Linear8bitLt
from support import error, same_bits


def fresh(device=None):
    return Linear8bitLt(256, 128, has_fp16_weights=False, threshold=6.0, device=device)


def inputs(device, rows=4):
    return torch.randn(rows, 256, device=device, dtype=torch.bfloat16) * 2


def test_the_first_move_quantizes_and_later_ones_do_not(device):
    layer, x = fresh(), inputs(device)
    codes, absmax, _ = F.int8_vectorwise_quant(layer.weight)
    expected = layer.to(device)(x)
    for move in (
        lambda m: m.cpu(),
        lambda m: m.to(device),
        lambda m: m.float(),
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
    ):
        layer = move(layer)
        assert type(layer.weight) is Int8Params
        assert same_bits(layer.weight, codes)
        assert same_bits(layer.weight.SCB, absmax)
        assert layer.weight.SCB.device == layer.weight.device
    assert same_bits(layer(x), expected)


def test_meta_keeps_the_keys_and_the_shape(device):
    layer = fresh().to(device)
    keys = layer.state_dict().keys()
    assert layer.to("meta").state_dict().keys() == keys
    assert layer.weight.shape == (128, 256)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_an_input_past_the_range_of_fp16(device, dtype, threshold):
    layer = Linear8bitLt(256, 128, False, has_fp16_weights=False, threshold=threshold).to(device)
    x = inputs(device).to(dtype)
    x[1, 7] = 1e5
    result = layer(x)
    assert result.dtype == dtype
    assert error(result, x.float() @ F.int8_vectorwise_dequant(layer.weight, layer.weight.SCB).t()) < 0.01


def test_the_state_is_a_view_of_the_weight(device):
    layer = fresh().to(device)
    layer(inputs(device))
    layer.state.reset_grads()
    assert layer.state.CB.data_ptr() == layer.state_dict()["weight"].data_ptr() == layer.weight.data_ptr()
    layer.weight = Int8Params(torch.randn(128, 256), requires_grad=False, **layer.weight.__dict__).to(device)
    assert layer.state.SCB is layer.weight.SCB
    layer.state.threshold = 3.0
    assert (layer.threshold, layer.state.has_fp16_weights) == (3.0, False)


@pytest.mark.parametrize("target", ["fresh", "used", "meta"])
def test_load_state_dict(device, target):
    source, x = fresh().to(device), inputs(device)
    layer = fresh("meta" if target == "meta" else device)
    if target == "used":
        layer.to(device)(x)
    saved = source.state_dict()
    assert saved.keys() == {"weight", "SCB", "weight_format", "bias"}
    layer.load_state_dict(saved, assign=target == "meta")
    assert same_bits(layer(x), source(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"SCB": torch.ones(1)}, r"SCB has shape \[1\], but the weight has 128 rows"),
        ({"weight_format": torch.tensor(2, dtype=torch.uint8)}, "retired tiled layout"),
        ({"weight": torch.zeros(256, 128, dtype=torch.int8)}, r"shape \[256, 128\], but the layer's is \[128, 256\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(change, message):
    layer, x = fresh().cpu(), inputs("cpu")
    expected = layer(x)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(fresh().cpu().state_dict() | change)
    assert same_bits(layer(x), expected)


def test_a_float_weight_trains(device):
    layer = Linear8bitLt(256, 128).to(device)
    teacher = torch.nn.Linear(256, 128, device=device).requires_grad_(False)
    x = torch.randn(64, 256, device=device)
    optimizer = torch.optim.Adam(layer.parameters(), lr=2e-3)
    for _ in range(80):
        optimizer.zero_grad()
        (layer(x) - teacher(x)).square().mean().backward()
        optimizer.step()
    assert error(layer.eval()(x), teacher(x)) < 0.05
    assert layer.state_dict().keys() == {"weight", "bias"}


def test_a_layer_compiles_whole_before_its_first_call(device):
    layer = fresh().to(device)
    compiled, attributes = torch.compile(layer, fullgraph=True), dict(vars(layer))
    for rows in (1, 4, 33):
        x = inputs(device, rows).requires_grad_()
        ours, eager = compiled(x), layer(x)
        assert same_bits(ours, eager)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x)[0] for result in (ours, eager)))
    assert vars(layer).keys() == attributes.keys()
    assert all(vars(layer)[key] is value for key, value in attributes.items())
