"""The operators as citizens of the dispatcher: their checks, opcheck and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from bnb_ops import functional as F
from operator_examples import NAMES, examples, weight_arguments
from support import same_bits

ops = torch.ops.bnb


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("nested", [False, True])
def test_opcheck(device, name, nested):
    outcomes = torch.library.opcheck(getattr(ops, name).default, *examples(device, nested)[name])
    assert set(outcomes.values()) == {"SUCCESS"}


def test_one_graph_serves_every_row_count_forward_and_backward(device):
    weight = weight_arguments(device)
    bias = torch.randn(48, device=device, requires_grad=True)

    def both_products(x):
        return ops.linear_4bit_transposed(ops.linear_4bit(x, **weight, bias=bias).relu(), **weight)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(both_products, fullgraph=True, dynamic=True, backend=counter)
    for rows in (3, 7, 150):
        x = torch.randn(rows, 128, device=device, requires_grad=True)
        ours, eager = compiled(x), both_products(x)
        assert same_bits(ours, eager)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (x, bias)) for result in (ours, eager)))
    assert counter.frame_count == 1


def test_one_graph_serves_every_size_of_the_codecs(device):
    def round_trips(x):
        four = F.dequantize_4bit(*F.quantize_4bit(x, compress_statistics=True, quant_type="nf4"))
        return four, F.dequantize_blockwise(*F.quantize_blockwise(x, blocksize=64, nested=True))

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(round_trips, fullgraph=True, dynamic=True, backend=counter)
    for shape in ((301, 77), (211, 190), (600, 50)):
        x = torch.randn(shape, device=device)
        assert all(map(same_bits, compiled(x), round_trips(x)))
    assert counter.frame_count == 1


def test_codecs_record_no_gradient(device):
    packed, state = F.quantize_nf4(torch.randn(64, device=device, requires_grad=True), compress_statistics=True)
    assert not state.offset.requires_grad
    assert not F.dequantize_4bit(packed, state).requires_grad


BAD_ARGUMENTS = [
    ("absmax", lambda t: t[:-1], "absmax has 95 elements, but 96 are needed for 6144 values in blocks of 64"),
    ("absmax", lambda t: t.repeat(2), "absmax has 192 elements, but 96 are needed"),
    ("absmax", lambda t: t.half(), "absmax must be Byte, not Half"),
    ("nested_absmax", lambda t: t.repeat(3), "nested_absmax has 3 elements, but 1 are needed for 96 scales"),
    ("nested_absmax", lambda t: t.half(), "nested_absmax must be Float, not Half"),
    ("nested_map", lambda t: t[:16], "nested_map has 16 elements, but 256 are needed"),
    ("offset", lambda t: None, "must be given together"),
    ("packed", lambda t: t[1:], r"packed has 3071 bytes, but 3072 are needed for a weight of shape \[48, 128\]"),
    ("input", lambda t: t[:, :48], r"input has shape \[4, 48\], but a weight of shape \[48, 128\] needs"),
    ("n", lambda _: -48, "no tensor has the shape"),
    ("n", lambda _: 2**57 + 48, "no tensor has the shape"),
    ("blocksize", lambda _: 96, "power of two from 32 to 4096, not 96"),
    ("quant_type", lambda _: "int4", "'nf4' or 'fp4', not 'int4'"),
    ("input", lambda t: t.long(), "input must be float32, float16 or bfloat16, not Long"),
    ("input", lambda t: t[0, 0], "at least one dimension"),
    ("bias", lambda t: t[:5], r"bias has shape \[5\], but a weight of shape \[48, 128\] needs \[48\]"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), BAD_ARGUMENTS)
@pytest.mark.parametrize("on_meta", [False, True])
def test_arguments_that_do_not_fit_are_named(device, name, spoil, message, on_meta):
    arguments = weight_arguments(device) | {
        "input": torch.randn(4, 128, device=device),
        "bias": torch.randn(48, device=device),
    }
    arguments[name] = spoil(arguments[name])
    if on_meta:
        arguments = {key: value.to("meta") if torch.is_tensor(value) else value for key, value in arguments.items()}
    with pytest.raises(RuntimeError, match=message):
        ops.linear_4bit(**arguments)


def test_the_codecs_check_their_arguments(device):
    values = torch.randn(300, device=device)
    codes, state = F.quantize_blockwise(values, blocksize=64)
    with pytest.raises(RuntimeError, match="absmax has 4 elements, but 5 are needed for 300 values"):
        F.dequantize_blockwise(codes, absmax=state.absmax[:4], blocksize=64)
    with pytest.raises(RuntimeError, match="codes must be Byte, not Float"):
        F.dequantize_blockwise(values, state)
    with pytest.raises(RuntimeError, match="map has 16 elements, but 256"):
        F.quantize_blockwise(values, code=values[:16])
    with pytest.raises(RuntimeError, match="input must be float32, float16 or bfloat16, not Double"):
        F.quantize_4bit(values.double())


def test_tensors_on_two_devices_are_named(cuda):
    with pytest.raises(RuntimeError, match="packed is on cpu, but the first argument is on cuda:0"):
        ops.linear_4bit(torch.randn(4, 128, device=cuda), **weight_arguments("cpu"))
