"""The product with a stack of experts, against a loop over the decoded ones."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from bnb_ops import functional as F
from support import FLOATS, error, misaligned, peak_bytes, same_bits


def stack(shape, device, **settings):
    count = torch.Size(shape).numel()
    weight = torch.randn(count) * reference.spread(0.02 * 4 ** torch.rand(count // 32 + 1), 32, count)
    return F.quantize_4bit(
        weight.view(shape).to(device), **{"quant_type": "nf4", "compress_statistics": True} | settings
    )


def product(x, routes, packed, state, transposed=False):
    op = torch.ops.bnb.grouped_linear_4bit_transposed if transposed else torch.ops.bnb.grouped_linear_4bit
    return op(
        x, routes, packed, state.absmax, *state.shape, state.blocksize, state.quant_type, *state.nested_arguments(256)
    )


def loop(x, routes, matrices):
    x = x.expand(*routes.shape, -1)
    result = x.new_zeros(*routes.shape, matrices.shape[-1])
    for expert, matrix in enumerate(matrices):
        result[routes == expert] = x[routes == expert] @ matrix
    return result


def check(x, routes, packed, state, transposed=False):
    matrices = reference.dequantize_4bit(packed, state).to(x.device)
    check_fused(lambda: product(x, routes, packed, state, transposed), x, routes, matrices, transposed)


def check_fused(run, x, routes, matrices, transposed):
    matrices = matrices if transposed else matrices.mT
    exact = loop(x.double(), routes, matrices.double())
    plain = loop(x.float(), routes, matrices.to(x.dtype).float()).to(x.dtype)
    result = run()
    assert (result.dtype, result.shape) == (x.dtype, exact.shape)
    assert not result[(routes < 0) | (routes >= len(matrices))].any()
    if exact.count_nonzero() >= 256:  # fewer are too few to compare two errors
        assert error(result, exact) <= 2 * error(plain, exact)
    rounding = 4 * torch.finfo(x.dtype).eps + x.shape[-1] ** 0.5 * 2**-23  # of operands and result; of the fp32 sum
    torch.testing.assert_close(result.double(), exact, rtol=0, atol=rounding * exact.abs().max())
    assert same_bits(result, run())


sizes = st.one_of(st.integers(9, 150), *(st.integers(1, 700 // step).map(step.__mul__) for step in (32, 64)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [False, True])
@given(
    st.tuples(st.integers(1, 6), sizes, sizes),
    st.sampled_from([1, 2, 5, 17, 40, 130]),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from([64, 64, 32, 128, 4096]),
    st.sampled_from(["nf4", "fp4"]),
    st.booleans(),
)
def test_any_shape_and_routing(capped, dtype, transposed, shape, tokens, top, shared, blocksize, quant_type, nested):
    weight = stack(shape, capped, blocksize=blocksize, quant_type=quant_type, compress_statistics=nested)
    routes = torch.randint(-1, shape[0] + 1, (tokens, top), device=capped)
    x = torch.randn(tokens, 1 if shared else top, shape[1 if transposed else 2], device=capped, dtype=dtype)
    check(x, routes, *weight, transposed)


@pytest.mark.parametrize("shape", [(128, 384, 768), (3, 1096, 2880), (300, 64, 4608)])
def test_many_experts_and_many_tokens(capped, shape):
    if capped == "cpu":
        pytest.skip("the CPU multiplies expert by expert, whatever their number")
    weight, (*int8, matrices) = stack(shape, capped), int8_stack(shape, capped)
    for tokens in (1, 9, 70, 300, 1100, 5000):
        routes = (torch.rand(tokens, 4, device=capped).square() * shape[0]).int()
        check(torch.randn(tokens, 1, shape[2], device=capped, dtype=torch.bfloat16), routes, *weight)
        check(torch.randn(tokens, 4, shape[1], device=capped, dtype=torch.float16), routes, *weight, True)
        for dtype in FLOATS:
            x = torch.randn(tokens, 1, shape[2], device=capped, dtype=dtype)
            check_fused(partial(torch.ops.bnb.grouped_linear_int8, x, routes, *int8), x, routes, matrices, False)


@pytest.mark.parametrize("shape", [(3, 1601, 259), (2, 4200, 515), (5, 403, 300), (4, 131, 528), (3, 257, 512)])
def test_ragged_experts(cuda, shape):
    weight, (*int8, matrices) = stack(shape, cuda), int8_stack(shape, cuda)
    for tokens in (2, 12, 40, 150, 700):
        routes = torch.randint(-1, shape[0], (tokens, 2), device=cuda)
        x = torch.randn(tokens, 1, shape[2], device=cuda, dtype=torch.bfloat16)
        check(x, routes, *weight)
        check_fused(partial(torch.ops.bnb.grouped_linear_int8, x, routes, *int8), x, routes, matrices, False)


@pytest.mark.parametrize("tokens", [5, 300])
def test_only_the_routed_experts_are_read_and_none_is_decoded_whole(device, tokens):
    packed, state = stack((8, 1024, 512), device, compress_statistics=False)
    x = torch.randn(tokens, 1, 512, device=device, dtype=torch.float16)
    routes = torch.randint(4, (tokens, 2), device=device) * 2
    expected = product(x, routes, packed, state)
    state.absmax.view(8, -1)[1::2] = torch.nan
    assert same_bits(product(misaligned(x), routes.t().contiguous().t(), packed, state), expected)
    assert peak_bytes(lambda: product(x, routes, packed, state)) < 8 * 1024 * 512
    assert error(product(x, routes, misaligned(packed), state), expected) < 2**-9


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients(device, dtype):
    weight = stack((8, 256, 128), device)
    routes = torch.tensor([[0, 3], [3, 7], [0, 7], [3, 0], [5, 3]], device=device)
    x = torch.randn(5, 1, 128, device=device, dtype=dtype, requires_grad=True)
    grad = torch.randn(5, 2, 256, device=device, dtype=dtype)
    matrices = reference.dequantize_4bit(*weight).to(device).double().mT
    exact = loop(grad.double(), routes, matrices.mT).sum(1, keepdim=True)
    (plain,) = torch.autograd.grad(loop(x, routes, matrices.to(dtype)), x, grad)
    compiled = torch.compile(F.grouped_linear_4bit, fullgraph=True, dynamic=True, backend="aot_eager")
    for function in (F.grouped_linear_4bit, compiled):
        (result,) = torch.autograd.grad(function(x, routes, *weight), x, grad)
        assert error(result, exact) <= 2 * error(plain, exact)
    with torch.autocast(device, torch.bfloat16):
        assert F.grouped_linear_4bit(x, routes, *weight).dtype == torch.bfloat16


def int8_stack(shape, device):
    codes, absmax, _ = torch.ops.bnb.quantize_int8(
        torch.randn(shape, device=device) * torch.rand(*shape[:2], 1, device=device)
    )
    return codes, absmax, codes * (absmax[..., None] / 127)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [False, True])
@given(st.tuples(st.integers(1, 6), sizes, sizes), st.sampled_from([1, 5, 40, 130]), st.integers(1, 3), st.booleans())
def test_int8_of_any_shape_and_routing(request, capped, dtype, transposed, shape, tokens, top, shared):
    codes, absmax, matrices = int8_stack(shape, capped)
    routes = torch.randint(-1, shape[0] + 1, (tokens, top), device=capped)
    x = torch.randn(tokens, 1 if shared else top, shape[1 if transposed else 2], device=capped, dtype=dtype)
    op = torch.ops.bnb.grouped_linear_int8_transposed if transposed else torch.ops.bnb.grouped_linear_int8
    if transposed or capped == "cuda" or "metal" in request.node.name:
        return check_fused(lambda: op(x, routes, codes, absmax, 2.0), x, routes, matrices, transposed)
    result = op(x, routes, codes, absmax, 2.0)
    assert not result[(routes < 0) | (routes >= shape[0])].any()
    for expert in range(shape[0]):
        rows = x.expand(*routes.shape, -1)[routes == expert]
        assert same_bits(result[routes == expert], torch.ops.bnb.linear_int8(rows, codes[expert], absmax[expert], 2.0))


def test_int8_gradients(device):
    codes, absmax, matrices = int8_stack((8, 256, 128), device)
    routes = torch.randint(8, (5, 2), device=device)
    x, grad = torch.randn(5, 1, 128, device=device, requires_grad=True), torch.randn(5, 2, 256, device=device)

    def layer(x):
        return torch.ops.bnb.grouped_linear_int8(x, routes, codes, absmax)

    assert error(torch.autograd.grad(layer(x), x, grad)[0], loop(grad, routes, matrices).sum(1, keepdim=True)) < 1e-6
    assert same_bits(torch.func.jvp(layer, (x,), (2 * x,))[1], layer(2 * x))
    assert same_bits(torch.vmap(layer)(torch.stack([x, -x]))[1], layer(-x))
    with torch.autocast(device, torch.bfloat16):
        assert same_bits(layer(x), layer(x.bfloat16()))


def test_empty_and_unfit_arguments(device):
    weight = stack((3, 8, 32), device)
    routes, x = torch.zeros(4, 2, dtype=torch.long, device=device), torch.randn(4, 2, 32, device=device)
    assert product(x[:0], routes[:0], *weight).shape == (0, 2, 8)
    with pytest.raises(RuntimeError, match=r"input has shape \[3, 2, 32\], but routes of shape \[4, 2\]"):
        product(x[:3], routes, *weight)
    with pytest.raises(RuntimeError, match="routes must be Long or Int, not Float"):
        product(x, routes.float(), *weight)
    with pytest.raises(RuntimeError, match="at most 4096 experts, not 5000"):
        product(x, routes, *stack((5000, 1, 32), device))
