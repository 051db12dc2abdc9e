"""Spoiled arguments and checkpoints: the right answer, or an error that names the cause and changes nothing."""

import copy
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

import bnb_ops
import reference
from bnb_ops import functional as F
from bnb_ops.utils import pack_dict_to_tensor, unpack_tensor_to_dict
from operator_examples import NAMES, examples
from support import error, misaligned, same_bits

many = settings(max_examples=150)


def with_element(value):
    def spoil(tensor):
        if not tensor.is_floating_point() or not tensor.numel():
            return tensor
        return tensor.flatten().index_fill(0, tensor.new_tensor([0]).long(), value).view(tensor.shape)

    return spoil


TENSOR_FAULTS = [
    lambda t: t.flatten()[:-1],
    lambda t: t.flatten()[:0],
    lambda t: t.flatten()[:1].sum().to(t.dtype),
    lambda t: t.flatten().repeat(2),
    lambda t: t.flatten(),
    lambda t: t[None],
    lambda t: t[None][..., :0],
    lambda t: torch.stack([t, t], -1)[..., 0],
    lambda t: t.flatten()[:1].view([1] * t.dim()).expand(t.shape) if t.numel() else t,
    lambda t: t.to("meta"),
    lambda t: t.to("cpu"),
    misaligned,
    *(lambda t, dtype=dtype: t.to(dtype) for dtype in (torch.half, torch.double, torch.uint8, torch.int8, torch.bool)),
    *map(with_element, (torch.nan, torch.inf, -torch.inf, 1e-40)),
]
OTHER_FAULTS = {
    int: [0, 1, -1, 33, 2**31, 2**32 + 64, 2**62, -(2**63)],
    float: [-1.0, torch.nan, torch.inf, 1e-45, 1e39],
    str: ["", "NF4", "int4", "__import__('os')"],
    torch.dtype: [torch.double, torch.int8, torch.complex64, torch.float8_e4m3fn],
}


def spoiled(draw, value):
    if torch.is_tensor(value):
        return draw(st.sampled_from(TENSOR_FAULTS))(value.detach())
    if isinstance(value, list) and value:
        return [*value[:-1], *draw(st.sampled_from([[], value[-1:] * 2, [spoiled(draw, value[-1])]]))]
    return draw(st.sampled_from(OTHER_FAULTS.get(type(value), [value])))


def dense_copy(tree):
    return tree_map_only(torch.Tensor, lambda t: t.detach().clone(memory_format=torch.contiguous_format), tree)


def same(a, b):
    pairs = zip(tree_leaves(a), tree_leaves(b), strict=True)
    return all(same_bits(x, y) for x, y in pairs if torch.is_tensor(x) and not x.is_meta)


@pytest.mark.parametrize("name", NAMES)
@many
@given(st.data(), st.booleans())
def test_every_operator(device, name, data, nested):
    op = getattr(torch.ops.bnb, name).default
    positional, named = examples(device, nested)[name]
    arguments = dict(zip((argument.name for argument in op._schema.arguments), positional, strict=False)) | named
    for key in data.draw(st.lists(st.sampled_from(sorted(arguments)), min_size=1, max_size=2, unique=True)):
        arguments[key] = spoiled(data.draw, arguments[key])
    before = dense_copy(arguments)
    try:
        result = op(**arguments)
    except RuntimeError as fault:
        assert re.search(rf"bnb::{name}\b", str(fault))  # noqa: PT017
        assert same(arguments, before)
        return
    # Layouts change nothing. Alignment may choose another kernel, which rounds differently.
    expected = op(**before)
    assert same(arguments, before)
    for ours, plain in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        if ours is not None:
            torch.testing.assert_close(ours, plain, rtol=0.02, atol=0.02, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_whose_memory_was_freed_is_refused(device, name):
    op, arguments = getattr(torch.ops.bnb, name).default, examples(device, True)[name]
    for i, leaf in enumerate(tree_leaves(arguments)):
        if torch.is_tensor(leaf) and (name, i) != ("linear_int8", 5):  # whose master weight is never read
            copies = dense_copy(arguments)
            tree_leaves(copies)[i].untyped_storage().resize_(0)
            with pytest.raises(RuntimeError, match="memory was freed"):
                op(*copies[0], **copies[1])


def test_writing_to_one_state_spoils_no_other(device):
    weight = torch.randn(64, 64, device=device)

    def states():
        (parameter := torch.nn.Parameter(weight.clone())).grad = weight
        (optimizer := bnb_ops.optim.Adam8bit([parameter])).step()
        codecs = F.quantize_nf4(weight, compress_statistics=True), F.quantize_blockwise(weight, nested=True)
        maps = [part.code for _, state in codecs for part in (state, state.state2)]
        return [*optimizer.state[parameter].values(), *maps]

    earlier = states()
    expected = dense_copy(earlier)
    for tensor in states():
        tensor.zero_()
    assert same(earlier, expected)
    assert same(states(), expected)


JSON_FAULTS = [
    None,
    True,
    -1,
    0,
    48,
    2**70,
    1e300,
    float("nan"),
    "",
    "exit()",
    [],
    {},
    [2**40, 2**40],
    [-24, -128],
    [24.0, 128],
]


def spoil_entry(draw, entries):
    key = draw(st.sampled_from(sorted(entries, key=str)))
    value = entries[key]
    if draw(st.integers(0, 9)) == 0:
        del entries[key]
    elif isinstance(value, dict):
        spoil_entry(draw, value)
    elif not torch.is_tensor(value):
        entries[key] = draw(st.sampled_from(JSON_FAULTS))
    elif "quant_state" in key and draw(st.integers(0, 3)):
        spoil_entry(draw, fields := unpack_tensor_to_dict(value))
        entries[key] = pack_dict_to_tensor(fields)
    else:
        entries[key] = spoiled(draw, value)


def parametrized():
    layer = torch.nn.Linear(128, 24, False)
    bnb_ops.nn.parametrize.replace_parameter_4bit(layer, "weight", compress_statistics=True)
    return layer


LAYERS = {
    "4bit": lambda: bnb_ops.nn.LinearNF4(128, 24, False),
    "int8": lambda: bnb_ops.nn.Linear8bitLt(128, 24, False, has_fp16_weights=False),
    "parametrized": parametrized,
}


def weight_in(entries):
    if "SCB" in entries:
        return entries["weight"].cpu() * entries["SCB"].cpu().float()[:, None] / 127
    statistics = {key: value for key, value in entries.items() if key != "weight"}
    return reference.dequantize_4bit(entries["weight"], F.QuantState.from_dict(statistics, "cpu"))


@pytest.mark.parametrize("kind", LAYERS)
@settings(max_examples=400)
@given(st.data())
def test_every_layers_loader(device, kind, data):
    layer, entries = LAYERS[kind]().to(device), LAYERS[kind]().to(device).state_dict()
    spoil_entry(data.draw, entries)
    before, given_entries = copy.deepcopy(layer.state_dict()), dense_copy(entries)
    try:
        layer.load_state_dict(entries)
    except RuntimeError as fault:
        assert "weight" in str(fault)  # noqa: PT017
        assert same(layer.state_dict(), before)
    else:
        result = layer(torch.eye(128, device=device)).t().cpu()
        if not entries["weight"].is_floating_point():  # which int8 layers take for a dense weight
            expected = weight_in(entries)
            finite = expected.isfinite().all(1)
            assert not result[~finite].isfinite().all(1).any()
            torch.testing.assert_close(result[finite], expected[finite], rtol=1e-3, atol=1e-5)
    assert same(entries, given_entries)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdEMAMix8bit", "Lion32bit"])
@settings(max_examples=300)
@given(st.data())
def test_the_optimizers_loader(device, name, data):
    parameter = torch.nn.Parameter(torch.randn(65, 65, device=device))
    parameter.grad = torch.randn_like(parameter)
    optimizer = getattr(bnb_ops.optim, name)([parameter])
    optimizer.step()
    saved, before = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(optimizer.state_dict())
    spoil_entry(data.draw, data.draw(st.sampled_from([saved["state"][0], saved["param_groups"][0]])))
    try:
        optimizer.load_state_dict(saved)
    except ValueError:
        assert same(optimizer.state_dict(), before)
        assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    else:
        optimizer.step()
        assert optimizer.state[parameter]["step"] > 0


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("nested", [False, True])
def test_no_codec_makes_a_bad_value_plausible(capped, value, nested):
    weight = torch.randn(300, 256, device=capped)
    weight[7, 100] = value
    for decoded in (
        F.dequantize_4bit(*F.quantize_nf4(weight, compress_statistics=nested)),
        F.dequantize_4bit(*F.quantize_fp4(weight, compress_statistics=nested, scale_search=True)),
        F.dequantize_blockwise(*F.quantize_blockwise(weight, blocksize=256, nested=nested)),
        F.int8_vectorwise_dequant(*F.int8_vectorwise_quant(weight)[:2]),
    ):
        assert not decoded[7, 100].isfinite()
        assert error(decoded[256:], weight[256:]) < 0.15
