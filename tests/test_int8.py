"""LLM.int8's operators and functions."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bnb_ops
import reference
from bnb_ops import functional as F
from support import FLOATS, error, misaligned, same_bits, vectors

ops = torch.ops.bnb


def activations(m, k, outliers, device, dtype):
    x = torch.randn(m, k).clamp(-5, 5) * torch.rand(m, 1)
    x[torch.randint(m, (outliers,)), torch.randperm(k)[:outliers]] = torch.randn(outliers).sign() * (
        6 + 30 * torch.rand(outliers)
    )
    return x.to(device, dtype)


def weights(n, k, device):
    return torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device), torch.rand(n, device=device) * 0.1 + 0.01


def check(x, weight, absmax, threshold, bias=None):
    result = ops.linear_int8(x, weight, absmax, threshold, bias)
    exact = reference.linear_int8(x, weight, absmax, threshold, bias)
    assert result.dtype == x.dtype
    # One rounding to the result's dtype, after sums in fp32.
    torch.testing.assert_close(
        result.double(), exact, rtol=torch.finfo(x.dtype).eps / 2, atol=2e-5 * max(1, exact.abs().max().item())
    )
    assert same_bits(result, ops.linear_int8(x, weight, absmax, threshold, bias))


rows = st.sampled_from([1, 2, 5, 8, 9, 16, 17, 32, 33, 64, 100, 129, 300])
sizes = st.one_of(
    st.integers(1, 300), *(st.integers(1, 1400 // step).map(lambda i, step=step: i * step) for step in (8, 16, 128))
)
shares = st.sampled_from([0, 0.01, 0.3, 1])
layouts = st.sampled_from([lambda t: t, lambda t: t, misaligned, lambda t: t.t().contiguous().t()])


@given(rows, sizes, shares, st.sampled_from([0.0, 6.0]), st.sampled_from(FLOATS), layouts)
def test_quantizing_rows(capped, m, k, share, threshold, dtype, layout):
    x = activations(m, k, int(share * k), capped, dtype)
    x[m // 2] *= m % 2
    codes, absmax, outliers = ops.quantize_int8(layout(x), threshold)
    assert all(map(same_bits, (codes, absmax, outliers), reference.quantize_int8(x.cpu(), threshold)))
    expected = codes.cpu() * (absmax.cpu() / 127)[:, None]
    assert same_bits(ops.dequantize_int8(layout(codes), absmax, dtype), expected.to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@given(rows, sizes, sizes, shares, st.sampled_from([0.0, 6.0, 6.0]), st.booleans(), layouts)
def test_any_shape_and_any_share_of_outliers(capped, dtype, m, n, k, share, threshold, has_bias, layout):
    weight, absmax = weights(n, k, capped)
    bias = torch.randn(n, device=capped, dtype=dtype) if has_bias else None
    check(layout(activations(m, k, int(share * k), capped, dtype)), layout(weight), absmax, threshold, bias)


@pytest.mark.parametrize(("n", "k"), [(72, 14336), (17000, 528)])
def test_long_and_tall_weights(capped, n, k):
    weight, absmax = weights(n, k, capped)
    for m in (1, 20, 140) if capped == "cpu" else (1, 16, 30, 45, 60, 90, 128, 140, 190, 520, 2600):
        check(activations(m, k, 70, capped, torch.bfloat16), weight, absmax, 6.0)


def test_the_largest_sums_fit(capped):
    k = 2**17 - 16
    x = torch.ones(2, k, device=capped)
    weight = torch.tensor([[-128], [127]], dtype=torch.int8, device=capped).expand(2, k)
    check(x, weight, torch.ones(2, device=capped), 0.0)
    with pytest.raises(RuntimeError, match="fewer than 131072 columns"):
        ops.linear_int8(x.repeat(1, 2), weight.repeat(1, 2), torch.ones(2, device=capped))


def test_the_stored_vectors(capped):
    case = vectors("int8-threshold6", capped)
    codes, absmax, _ = F.int8_vectorwise_quant(case["input"])
    assert same_bits(absmax, case["SCB"])
    # Their reciprocal is approximate, so a value on a half may go either way.
    scaled = case["input"].double() * 127 / absmax[:, None]
    assert ((codes == case["weight"]) | ((scaled.frac().abs() - 0.5).abs() < 1e-6 * scaled.abs())).all()
    y = ops.linear_int8(case["x"], case["weight"], case["SCB"], 6.0)
    assert (y - case["y"]).abs().max() <= 1e-3 * (case["y"].max() - case["y"].min())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_nothing_passes_through_fp16(device, dtype, threshold):
    dense = torch.randn(128, 256, device=device, dtype=dtype) * 1e5
    x = torch.randn(4, 256, device=device, dtype=dtype)
    x[1, 7] = 1e5
    result = bnb_ops.matmul(x, dense, threshold=threshold)
    assert result.dtype == dtype
    assert error(result, x.double() @ dense.double().t()) < 0.02


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("threshold", [0.0, 6.0])
@pytest.mark.parametrize("m", [3, 50])
def test_a_non_finite_input_spoils_its_own_row_only(capped, poison, threshold, m):
    x = activations(m, 256, 3, capped, torch.float16)
    x[1, 9] = poison
    finite = ops.linear_int8(x, *weights(40, 256, capped), threshold).isfinite()
    assert not finite[1].any()
    assert finite[0].all()
    assert finite[2:].all()


@pytest.mark.parametrize("batch", [(), (0,), (2, 3), (2, 1, 3)])
def test_any_rank_and_gradients(device, batch):
    master = torch.randn(40, 64, device=device, requires_grad=True)
    x = torch.randn(*batch, 64, device=device, requires_grad=True)
    bias = torch.randn(40, device=device, requires_grad=True)
    # Tokens of very different scale, which a gradient computed in int8 gets wrong.
    grad = torch.randn(*batch, 40, device=device) * 10 ** torch.randn(*batch, 1, device=device)
    result = bnb_ops.matmul(x, master, threshold=2.0, bias=bias)
    decoded = F.int8_vectorwise_dequant(*F.int8_vectorwise_quant(master)[:2]).requires_grad_()
    dense = torch.nn.functional.linear(x, decoded, bias)
    torch.testing.assert_close(result, dense, atol=0.2, rtol=0)
    torch.testing.assert_close(
        torch.autograd.grad(result, (x, master, bias), grad), torch.autograd.grad(dense, (x, decoded, bias), grad)
    )


@pytest.mark.parametrize("batch", [(), (0,), (2, 50)])
@pytest.mark.parametrize(("n", "k"), [(41, 64), (40, 67), (43, 70)])
def test_gradients_through_ragged_weights(device, batch, n, k):
    weight, absmax = weights(n, k, device)
    decoded = weight * absmax[:, None].double() / 127
    x = torch.randn(*batch, k, device=device, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn(*batch, n, device=device, dtype=torch.bfloat16)
    close = partial(torch.testing.assert_close, rtol=2**-7, atol=2**-7, check_dtype=False)
    close(torch.autograd.grad(ops.linear_int8(x, weight, absmax), x, grad)[0], grad.double() @ decoded)
    (first,) = torch.autograd.grad(ops.linear_int8(x, weight, absmax), x, grad.requires_grad_(), create_graph=True)
    close(torch.autograd.grad(first, grad, x)[0], x.double() @ decoded.t())


@given(rows, sizes, shares, st.sampled_from([0.0, 6.0]), st.sampled_from(FLOATS), layouts)
def test_quantizing_columns(capped, m, k, share, threshold, dtype, layout):
    x = activations(m, k, int(share * k), capped, dtype)
    x[:, k // 2] *= k % 2
    codes, absmax = ops.quantize_int8_columns(layout(x), threshold)
    usual = x.where(x.abs() < (threshold or torch.inf), 0).cpu()
    assert all(map(same_bits, (codes.t(), absmax), reference.quantize_int8(usual.t())))


@pytest.mark.parametrize("shape", [(0, 5), (5,), (2, 3, 40), (3000, 700), (70, 70_003), (2, 140_001), (90_000, 3)])
@pytest.mark.parametrize("shift", [0, 1, 2])
def test_quantizing_any_shape_both_ways(device, shape, shift):
    x = torch.randn(shift + math.prod(shape), device=device, dtype=torch.float16)[shift:].view(shape)
    row_codes, column_codes, row_absmax, column_absmax, _ = F.int8_double_quant(x)
    matrix = x.view(-1, shape[-1]).cpu()
    assert row_codes.shape == column_codes.shape == shape
    assert all(map(same_bits, (row_codes.view_as(matrix), row_absmax), reference.quantize_int8(matrix)))
    # A row of zeros changes no scale, and gives an empty matrix some.
    codes, absmax, _ = reference.quantize_int8(torch.nn.functional.pad(matrix.t(), (0, 1)))
    assert same_bits(column_codes.view_as(matrix), codes[:, :-1].t())
    assert same_bits(column_absmax, absmax)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_the_scales_of_its_row_and_column(capped, poison):
    for column in (0, 40, 74):
        x = torch.randn(70, 75, device=capped)
        x[3, column] = poison
        _, _, of_rows, of_columns, _ = F.int8_double_quant(x)
        assert [(~scales.isfinite()).nonzero().item() for scales in (of_rows, of_columns)] == [3, column]


def test_autocast(device):
    master = torch.randn(40, 64, device=device, requires_grad=True)
    x = torch.randn(3, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        result = bnb_ops.matmul(x, master)
    assert same_bits(result, bnb_ops.matmul(x.bfloat16(), master))
    result.sum().backward()
    assert master.grad.dtype == torch.float32


def test_arguments_that_do_not_fit_are_named(device):
    weight, absmax = weights(8, 32, device)
    x = torch.randn(2, 32, device=device)
    for arguments, message in [
        ((x, weight, absmax[:1]), r"absmax has 1 elements, but 8 are needed for codes of shape \[8, 32\]"),
        ((x, weight.byte(), absmax), "weight must be int8, not Byte"),
        ((x.long(), weight, absmax), "input must be float32, float16 or bfloat16"),
        ((x[:, :9], weight, absmax), "needs its last size to be 32"),
        ((x, weight, absmax, -1.0), "threshold must be 0 or more"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.linear_int8(*arguments)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 5, 7), (40, 64, 128)])
def test_the_separate_steps_add_up_to_the_product(device, m, n, k):
    x = activations(m, k, 2, device, torch.float16)
    weight, weight_absmax = weights(n, k, device)
    row_codes, column_codes, row_absmax, column_absmax, outliers = F.int8_double_quant(x, threshold=6.0)
    assert torch.equal(outliers, (x.abs() >= 6).any(0).nonzero().flatten())
    usual = x.masked_fill(x.abs() >= 6, 0)
    assert error(column_codes * column_absmax / 127, usual) < 0.01

    sums = F.int8_linear_matmul(row_codes, weight)
    assert torch.equal(sums.cpu(), row_codes.cpu().int() @ weight.cpu().int().t())
    extra = x[:, outliers].float() @ F.int8_vectorwise_dequant(weight, weight_absmax)[:, outliers].t()
    state = bnb_ops.MatmulLtState(SCB=weight_absmax, has_fp16_weights=False, threshold=6.0)
    assert (
        error(F.int8_mm_dequant(sums, row_absmax, weight_absmax) + extra, bnb_ops.matmul(x, weight, state=state)) < 1e-3
    )


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 17, 769), (131, 33, 1567), (2, 5, 40000)])
def test_the_integer_product_is_exact_at_every_level(capped, m, n, k):
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
    a[0], b[0] = -128, -128
    assert torch.equal(F.int8_linear_matmul(a.to(capped), b.to(capped)).cpu().double(), a.double() @ b.double().t())


@given(
    st.sampled_from([1, 8, 9, 17, 40, 700]),
    st.integers(1, 2000),
    st.integers(1, 2000),
    st.sampled_from([1, 16]),
    st.booleans(),
)
def test_the_integer_product_is_exact_and_scales(device, m, n, k, granule, shifted):
    n, k = n + -n % granule, k + -k % granule
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8, device=device) for rows in (m, n))
    sums = F.int8_linear_matmul(*(map(misaligned, (a, b)) if shifted else (a, b)))
    assert torch.equal(sums.double(), a.double() @ b.double().t())
    of_rows, of_columns, bias = (torch.rand(size, device=device) for size in (m, n, n))
    scaled = torch.ops.bnb.dequantize_sums(
        sums, of_rows, misaligned(of_columns) if shifted else of_columns, torch.float32, bias
    )
    torch.testing.assert_close(scaled, sums * of_rows[:, None] * of_columns / 127**2 + bias, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("n", "k"), [(67, 128), (64, 131)])
def test_many_rows_of_awkward_length_have_gradients(device, n, k):
    weight, absmax = weights(n, k, device)
    x = torch.randn(2, 200, k, device=device, dtype=torch.bfloat16)
    decoded = F.int8_vectorwise_dequant(weight, absmax)

    def layer(x):
        return torch.ops.bnb.linear_int8(x, weight, absmax)

    result, tangent = torch.func.jvp(layer, (x,), (x,))
    assert error(tangent, x.float() @ decoded.t()) < 2**-8
    assert error(torch.func.vjp(layer, x)[1](result)[0], result.float() @ decoded) < 2**-8
