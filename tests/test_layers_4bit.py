"""Linear4bit and Params4bit as a module and a parameter."""

import copy
import gc
import io
import pickle
import weakref
from functools import partial

import pytest
import torch

from bnb_ops import functional as F
from bnb_ops.nn import Linear4bit, Linear8bitLt, LinearFP4, LinearNF4, Params4bit
from support import error, same_bits

storages = pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])


def layer_on(device, **settings):
    return LinearNF4(256, 128, **settings).to(device)


def inputs(device, rows=4, dtype=torch.bfloat16):
    return torch.randn(rows, 256, device=device, dtype=dtype)


def snapshot(layer):
    return {key: value.clone() for key, value in layer.state_dict().items()}


def same_state(a, b):
    return a.keys() == b.keys() and all(same_bits(a[key], b[key]) for key in a)


@pytest.mark.parametrize(("kind", "quant_type"), [(LinearNF4, "nf4"), (LinearFP4, "fp4"), (Linear4bit, "fp4")])
def test_the_first_move_quantizes(device, kind, quant_type):
    dense = torch.nn.Linear(256, 128)
    layer = kind(256, 128)
    layer.load_state_dict(dense.state_dict())
    with pytest.raises(RuntimeError, match="not quantized yet"):
        layer(inputs("cpu"))
    weight = layer.weight
    layer.to(device)
    packed, state = F.quantize_4bit(dense.weight.to(device), compress_statistics=True, quant_type=quant_type)
    assert layer.weight is weight
    assert same_bits(weight, packed)
    assert weight.quant_state == layer.quant_state == state
    assert weight.nested_absmax is weight.quant_state.state2.absmax
    x = inputs(device, dtype=torch.float32)
    assert error(layer(x), x @ F.dequantize_4bit(packed, state).t() + layer.bias) < 1e-6


@pytest.mark.parametrize("compute_dtype", [None, torch.float32, torch.bfloat16])
def test_a_forward_changes_nothing(device, compute_dtype):
    layer = layer_on(device, compute_dtype=compute_dtype).eval()
    before, attributes = snapshot(layer), dict(vars(layer))
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        assert layer(inputs(device, dtype=dtype)).dtype == dtype
    assert same_state(snapshot(layer), before)
    assert all(vars(layer)[key] is value for key, value in attributes.items())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compute_dtype", [None, torch.float32])
def test_fp16_stays_fp16_under_hugging_faces_default_compute_dtype(device, compute_dtype):
    layer, x = layer_on(device, compute_dtype=compute_dtype, bias=False), inputs(device, dtype=torch.float16)
    result = layer(x)
    assert result.dtype == torch.float16
    assert error(result, x.float() @ F.dequantize_4bit(layer.weight, layer.quant_state).t()) < 2**-10


def test_a_narrow_layer_trains_after_it_has_run_in_eval_mode(device):
    layer, x = LinearNF4(256, 10).to(device), inputs(device).requires_grad_()
    expected = layer.eval()(x.detach())
    result = layer.train()(x)
    assert same_bits(result, expected)
    result.sum().backward()
    assert error(x.grad[0], F.dequantize_4bit(layer.weight, layer.quant_state).sum(0)) < 2**-7


def test_a_padded_weight_is_saved_loaded_and_cast(device):
    source, target = (LinearNF4(65, 3, quant_storage=torch.float32).to(device) for _ in range(2))
    assert source.weight.nbytes == 100
    target.load_state_dict(source.state_dict())
    x = torch.randn(2, 65, device=device)
    dense = F.dequantize_4bit(source.weight, source.quant_state)
    assert error(target.double().float()(x), x @ dense.T + source.bias) < 1e-5


@storages
def test_moves_and_casts_keep_the_weight_whole(device, storage):
    layer = layer_on(device, quant_storage=storage, bias=False)
    x = inputs(device)
    before, expected = snapshot(layer), layer(x)
    for move in (
        lambda m: m.cpu(),
        lambda m: m.half(),
        lambda m: m.to(device, torch.float64),
        lambda m: m.type(torch.float16),
        lambda m: m.to(device),
    ):
        move(layer)
        assert type(layer.weight) is Params4bit
        assert layer.weight.quant_state.absmax.device == layer.quant_state.absmax.device == layer.weight.device
        assert same_state(snapshot(layer), before)
    assert same_bits(layer(x), expected)
    assert same_bits(layer.weight.to(torch.float16), layer.weight)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_goes_back_and_forth_and_holds_no_gpu_memory_on_the_cpu(cuda, has_run):
    def build():
        torch.manual_seed(1)
        return torch.nn.Sequential(LinearNF4(256, 128), Linear8bitLt(128, 64, has_fp16_weights=False)).to(cuda)

    x = inputs(cuda)
    expected = build()(x).detach()  # the shared tables stay
    before, model = torch.cuda.memory_allocated(), build()
    if has_run:
        model(x)
    saved = {key: value.cpu() for key, value in model.state_dict().items()}
    for away, back in ((lambda: model.to("cpu"), lambda: model.to(cuda)), (model.cpu, model.cuda)):
        assert same_state(away().state_dict(), saved)
        assert torch.cuda.memory_allocated() == before
        assert same_state(back().state_dict(), saved)
    assert same_bits(model(x), expected)


def test_meta_keeps_the_keys_and_the_shape(device):
    layer = layer_on(device)
    saved, x = snapshot(layer), inputs(device)
    expected = layer(x)
    layer.to("meta")
    assert layer.state_dict().keys() == saved.keys()
    assert layer.weight.shape == saved["weight"].shape
    layer.to_empty(device=device).load_state_dict(saved)
    assert same_bits(layer(x), expected)


@storages
@pytest.mark.parametrize("target", ["quantized", "fresh", "meta"])
@pytest.mark.parametrize("strict", [False, True])
def test_load_state_dict(device, storage, target, strict):
    source = layer_on(device, quant_storage=storage)
    layer = Linear4bit(256, 128, compress_statistics=False, device="meta" if target == "meta" else device)
    if target == "quantized":
        layer.to(device)
    outcome = layer.load_state_dict(source.state_dict(), strict, assign=target == "meta")
    assert not outcome.missing_keys + outcome.unexpected_keys
    x = inputs(device)
    expected = source(x)
    if target != "meta":
        source.weight.data.zero_()
        source.weight.quant_state.absmax.zero_()
    assert same_bits(layer(x), expected)


@pytest.mark.parametrize("kind", [LinearNF4, partial(Linear8bitLt, has_fp16_weights=False)])
@pytest.mark.parametrize("assign", [False, True])
def test_dense_weights_load_when_torch_swaps_parameters(device, monkeypatch, kind, assign):
    dense, x = torch.nn.Linear(256, 128).state_dict(), inputs(device)

    def result():
        (layer := kind(256, 128)).load_state_dict(copy.deepcopy(dense), assign=assign)
        return layer.to(device)(x)

    expected = result()
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    assert same_bits(result(), expected)


def test_a_dense_checkpoint_loads_into_a_quantized_layer(device):
    dense, layer = torch.nn.Linear(256, 128, device=device), layer_on(device)
    layer.load_state_dict(dense.state_dict())
    assert layer.weight.quant_state == F.quantize_nf4(dense.weight, compress_statistics=True)[1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: {key: saved[key] for key in ("weight", "bias")}, "packed bytes need"),
        (lambda saved: saved | {"weight.absmax": saved["weight.absmax"][:9]}, "absmax has 9 elements, but 512"),
        (lambda saved: LinearNF4(128, 256).cpu().state_dict(), r"shape \[256, 128\], but the layer's is \[128, 256\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(spoil, message):
    layer = layer_on("cpu")
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(spoil(layer_on("cpu").state_dict()), strict=False)
    assert same_state(snapshot(layer), before)


def saved_and_loaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), saved_and_loaded]
)
def test_copies_work_as_the_original(device, duplicate):
    layer, x = layer_on(device), inputs(device)
    twin, expected = duplicate(layer), layer(x)
    layer.weight.data.zero_()
    layer.weight.quant_state.absmax.zero_()
    assert type(twin.weight) is Params4bit
    assert twin.weight.quant_state is twin.quant_state
    assert same_bits(twin.cpu().to(device)(x), expected)


@storages
def test_a_parameter_is_rebuilt_from_its_attributes(device, storage):
    layer = layer_on(device, quant_storage=storage)
    layer.weight._is_hf_initialized = True
    old = layer.weight
    assert same_bits(Params4bit(old.data.cpu(), requires_grad=False, **old.__dict__).to(device), old)

    merged = torch.randn(128, 256)
    layer.weight = Params4bit(merged, **old.__dict__ | {"bnb_quantized": False}).to(device)
    packed, state = F.quantize_nf4(merged.to(device), compress_statistics=True, quant_storage=storage)
    assert same_bits(layer.weight, packed)
    assert layer.quant_state == state


def test_a_plain_tensor_of_the_same_bytes_still_runs(device):
    layer, x = layer_on(device, quant_storage=torch.bfloat16), inputs(device)
    expected = layer(x)
    layer.weight = torch.nn.Parameter(layer.weight.data.flatten(), requires_grad=False)
    assert same_bits(layer(x), expected)


def test_deleting_a_layer_frees_it_at_once():
    gc.disable()
    try:
        reference = weakref.ref(layer_on("cpu").weight.quant_state.absmax)
        assert reference() is None
    finally:
        gc.enable()


def test_a_layer_compiles_whole_before_its_first_call(device):
    layer = layer_on(device)
    compiled, attributes = torch.compile(layer, fullgraph=True), dict(vars(layer))
    for rows in (1, 4, 33):
        x = inputs(device, rows).requires_grad_()
        ours, eager = compiled(x), layer(x)
        assert same_bits(ours, eager)
        assert same_bits(*(torch.autograd.grad(result.sum(), x)[0] for result in (ours, eager)))
    assert vars(layer).keys() == attributes.keys()
    assert all(vars(layer)[key] is value for key, value in attributes.items())
