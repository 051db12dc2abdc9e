"""The product with a stack of experts, against a loop over the decoded ones."""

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
    matrices = matrices if transposed else matrices.mT
    exact = loop(x.double(), routes, matrices.double())
    plain = loop(x.float(), routes, matrices.to(x.dtype).float()).to(x.dtype)
    result = product(x, routes, packed, state, transposed)
    assert (result.dtype, result.shape) == (x.dtype, exact.shape)
    assert not result[(routes < 0) | (routes >= len(matrices))].any()
    if exact.count_nonzero() >= 256:  # fewer are too few to compare two errors
        assert error(result, exact) <= 2 * error(plain, exact)
    rounding = 4 * torch.finfo(x.dtype).eps + x.shape[-1] ** 0.5 * 2**-23  # of operands and result; of the fp32 sum
    torch.testing.assert_close(result.double(), exact, rtol=0, atol=rounding * exact.abs().max())
    assert same_bits(result, product(x, routes, packed, state, transposed))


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
    weight = stack(shape, capped)
    for tokens in (1, 9, 70, 300, 1100, 5000):
        routes = (torch.rand(tokens, 4, device=capped).square() * shape[0]).int()
        check(torch.randn(tokens, 1, shape[2], device=capped, dtype=torch.bfloat16), routes, *weight)
        check(torch.randn(tokens, 4, shape[1], device=capped, dtype=torch.float16), routes, *weight, True)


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
