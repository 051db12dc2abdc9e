"""The products' results, under the accuracy rule of docs/architecture.md."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bnb_ops
import reference
from bnb_ops import functional as F
from support import BLOCKSIZES, FLOATS, error, misaligned, peak_bytes, same_bits


def quantized(n, k, device, blocksize=64, quant_type="nf4", nested=True):
    # Scales that differ a lot from one stretch to the next expose a wrong index.
    weight = torch.randn(n, k) * reference.spread(0.02 * 4 ** torch.rand(n * k // 32 + 1), 32, n * k).view(n, k)
    return F.quantize_4bit(weight.to(device), blocksize=blocksize, compress_statistics=nested, quant_type=quant_type)


def product(x, packed, state, bias=None, transposed=False, compute_dtype=None):
    op = torch.ops.bnb.linear_4bit_transposed if transposed else torch.ops.bnb.linear_4bit
    nested = state.nested_arguments(256)
    return op(x, packed, state.absmax, *state.shape, state.blocksize, state.quant_type, *nested, bias, compute_dtype)


def check(x, packed, state, bias=None, transposed=False):
    weight = reference.dequantize_4bit(packed, state).to(x.device)
    weight = weight if transposed else weight.t()
    shift = x.new_zeros(()) if bias is None else bias
    exact = x.double() @ weight.double() + shift.double()
    # What decoding and then multiplying in x's dtype gives, with sums in fp32.
    plain = torch.addmm(shift.float(), x.float(), weight.to(x.dtype).float()).to(x.dtype)
    result = product(x, packed, state, bias, transposed)
    assert result.dtype == x.dtype
    assert result.shape == exact.shape
    # A few outputs are too few to compare two errors, so those get the dtype's precision instead.
    few = (
        torch.finfo(x.dtype).eps
        * ((x.double() ** 2 @ weight.double() ** 2 + shift**2).sum().sqrt() / exact.norm()).item()
        * 2
    )
    assert error(result, exact) <= (
        2 * error(plain, exact) if exact.numel() >= 256 else max(few, 2 * error(plain, exact))
    )
    assert same_bits(result, product(x, packed, state, bias, transposed))


rows = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 16, 17, 31, 33, 50, 64, 65, 90, 128, 129, 200, 300])
sizes = st.one_of(
    st.integers(1, 200), *(st.integers(1, 1200 // step).map(lambda i, step=step: i * step) for step in (8, 32, 64, 256))
)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [False, True])
@given(
    rows,
    sizes,
    sizes,
    st.sampled_from([64, 64, *BLOCKSIZES]),
    st.sampled_from(["nf4", "fp4"]),
    st.booleans(),
    st.booleans(),
)
def test_any_shape_and_format(capped, dtype, transposed, m, n, k, blocksize, quant_type, nested, has_bias):
    packed, state = quantized(n, k, capped, blocksize, quant_type, nested)
    x = torch.randn(m, n if transposed else k, device=capped, dtype=dtype)
    bias = torch.randn(k if transposed else n, device=capped, dtype=dtype) if has_bias else None
    check(x, packed, state, bias, transposed)


@pytest.mark.parametrize(
    ("n", "k"), [(264, 14336), (2880, 2880), (17000, 544), (2301, 3072), (2801, 3001), (2100, 4304)]
)
def test_long_and_tall_weights(capped, n, k):
    packed, state = quantized(n, k, capped)
    for m in (
        (1, 7, 16, 40) if capped == "cpu" else (1, 2, 3, 4, 7, 12, 16, 24, 40, 64, 96, 128, 140, 160, 256, 520, 1100)
    ):
        check(
            torch.randn(m, k, device=capped, dtype=torch.bfloat16),
            packed,
            state,
            torch.randn(n, device=capped, dtype=torch.bfloat16),
        )
    for m in (70,) if capped == "cpu" else (1, 7, 30, 45, 70, 128, 520):
        check(torch.randn(m, n, device=capped, dtype=torch.float16), packed, state, transposed=True)
        check(torch.randn(m, k, device=capped, dtype=torch.float16), packed, state)
        if capped == "cuda":
            check(torch.randn(m, n, device=capped), packed, state, transposed=True)
            check(torch.randn(m, k, device=capped), misaligned(packed), state, torch.randn(n, device=capped))


@pytest.mark.parametrize("m", [1, 20, 150])
def test_any_strides_and_alignment(device, m):
    packed, state = quantized(96, 256, device)
    x = torch.randn(m, 256, device=device, dtype=torch.bfloat16)
    bias = torch.randn(96, 2, device=device, dtype=torch.bfloat16)[:, 0]
    expected = product(x, packed, state, bias.contiguous())
    assert same_bits(product(misaligned(x), packed.t(), state, misaligned(bias)), expected)
    assert same_bits(product(x.t().contiguous().t(), packed.repeat(1, 2)[:, :1], state, bias), expected)
    state.absmax = misaligned(state.absmax)
    state.state2.absmax = state.state2.absmax.repeat_interleave(2)[::2]
    assert same_bits(product(x, packed, state, bias), expected)
    check(x, misaligned(packed), state, bias)


@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (2, 3), (1, 2, 3)])
def test_any_rank(device, batch):
    packed, state = quantized(40, 64, device)
    x = torch.randn(*batch, 64, device=device)
    torch.testing.assert_close(bnb_ops.matmul_4bit(x, packed.t(), state), x @ F.dequantize_4bit(packed, state).t())


def test_an_empty_reduction_gives_the_bias(device):
    packed, state = F.quantize_nf4(torch.empty(5, 0, device=device))
    x, bias = torch.empty(3, 0, device=device), torch.randn(5, device=device)
    assert torch.equal(product(x, packed, state, bias), bias.expand(3, 5))
    assert not product(x, packed, state).any()


@pytest.mark.parametrize("m", [1, 5, 20, 70])
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_reaches_its_own_row_and_column_only(capped, m, dtype):
    weight = torch.randn(72, 320, device=capped)
    weight[9, 319] = torch.nan
    x = torch.randn(m + 1, 320, device=capped, dtype=dtype)
    x[m, 0] = torch.nan
    expected = (x.float() @ weight.t()).isnan()
    assert torch.equal(product(x, *F.quantize_nf4(weight)).isnan(), expected)


@pytest.mark.parametrize("k", [65, 96, 250, 2051])
@pytest.mark.parametrize("blocksize", [32, 64, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_nan_block_reaches_only_the_rows_that_it_covers(capped, k, blocksize, dtype):
    weight = torch.randn(70, k, device=capped)
    weight[5::9, 40] = weight[9::9, -1] = torch.nan
    packed, state = F.quantize_nf4(weight, blocksize=blocksize)
    spoiled = F.dequantize_4bit(packed, state).isnan().any(1)
    for m in (1, 6):
        x = torch.randn(m, k, device=capped, dtype=dtype)
        assert torch.equal(product(x, packed, state).isnan(), spoiled.expand(m, -1))


@pytest.mark.parametrize(("k", "blocksize"), [(65, 64), (97, 32), (161, 64)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_lone_nan_block_stays_in_its_rows_wherever_it_lies(capped, k, blocksize, dtype):
    packed, state = quantized(35, k, capped, blocksize, nested=False)
    x, scales = torch.randn(1, k, device=capped, dtype=dtype), state.absmax
    for block in range(len(scales)):
        state.absmax = scales.clone()
        state.absmax[block] = torch.nan
        assert torch.equal(product(x, packed, state)[0].isnan(), F.dequantize_4bit(packed, state).isnan().any(1))


@pytest.mark.parametrize("k", [8226, 8255])
@pytest.mark.parametrize("blocksize", [32, 64, 1024])
@pytest.mark.parametrize("dtype", FLOATS)
def test_long_rows_that_start_inside_a_block(capped, k, blocksize, dtype):
    packed, state = quantized(35, k, capped, blocksize)
    for m in (1, 4, 9):
        check(torch.randn(m, k, device=capped, dtype=dtype), packed, state)


@pytest.mark.parametrize(
    ("m", "k"), [(5, 32), (3, 16448), (3, 16449), (40, 8321), (130, 8194), (250, 4160), (385, 4161), (1030, 191)]
)
def test_rows_and_columns_past_one_pass(capped, m, k):
    packed, state = quantized(101, k, capped)
    x, bias = (torch.randn(shape, device=capped, dtype=torch.bfloat16) for shape in ((m, k), (101,)))
    check(x, packed, state, bias)


@pytest.mark.parametrize(
    ("n", "k"), [(8192, 1025), (8203, 1031), (4099, 2050), (2051, 4100), (4097, 1544), (8193, 272)]
)
@pytest.mark.parametrize(("blocksize", "nested", "dtype"), [(32, False, torch.float16), (256, True, torch.bfloat16)])
def test_tall_ragged_weights(cuda, n, k, blocksize, nested, dtype):
    packed, state = quantized(n, k, cuda, blocksize, nested=nested)
    bias = torch.randn(n, device=cuda, dtype=dtype)
    for m in (1, 9, 24, 50, 100, 200):
        check(torch.randn(m, k, device=cuda, dtype=dtype), packed, state, bias)


@pytest.mark.parametrize("k", [2049, 2064])
@pytest.mark.parametrize("m", [3, 40, 300])
def test_ragged_rows_take_no_nan_from_their_neighbours(cuda, m, k):
    weight = torch.randn(8200, k, device=cuda)
    weight[5::9, 70] = weight[9::11, -1] = torch.nan
    packed, state = F.quantize_nf4(weight)
    x = torch.randn(m, k, device=cuda, dtype=torch.bfloat16)
    x[1, 0] = x[1, -1] = torch.nan
    expected = F.dequantize_4bit(packed, state).isnan().any(1) | x.isnan().any(1, keepdim=True)
    assert torch.equal(product(x, packed, state).isnan(), expected)


def test_negative_scales(capped):
    packed, state = quantized(64, 256, capped, nested=False)
    state.absmax[::3] *= -1
    for m in (2, 40):
        check(torch.randn(m, 256, device=capped, dtype=torch.bfloat16), packed, state)


def test_fp32_follows_torchs_tf32_setting(cuda, monkeypatch):
    packed, state = quantized(256, 512, cuda)
    x = torch.randn(100, 512, device=cuda)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    torch.testing.assert_close(product(x, packed, state), x @ F.dequantize_4bit(packed, state).t(), rtol=0, atol=1e-5)


def test_compute_dtype(device):
    packed, state = quantized(64, 256, device)
    x, bias = torch.randn(4, 256, device=device), torch.randn(64, device=device)
    narrowed = product(x, packed, state, bias, compute_dtype=torch.bfloat16)
    assert same_bits(narrowed, product(x.bfloat16(), packed, state, bias.bfloat16()).float())
    assert same_bits(product(x.half(), packed, state, compute_dtype=torch.float32), product(x.half(), packed, state))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("k", [4096, 4099])
def test_few_rows_need_no_room_for_a_dense_weight(capped, dtype, k):
    packed, state = F.quantize_nf4(torch.randn(4096, k, device=capped, dtype=dtype), compress_statistics=True)
    for m in (1, 2, 8, 32, 64, 128):
        x = torch.randn(m, k, device=capped, dtype=dtype)
        product(x, packed, state)  # the first GEMM makes cuBLAS's workspace
        assert peak_bytes(partial(product, x, packed, state)) < 4096 * 4096 * 2 * 0.75


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients(device, dtype):
    packed, state = quantized(128, 256, device)
    x = torch.randn(2, 5, 256, device=device, dtype=dtype, requires_grad=True)
    bias = torch.randn(128, device=device, requires_grad=True)
    grad = torch.randn(2, 5, 128, device=device, dtype=dtype)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = product(x, packed, state, bias)
    result.mul_(1).backward(grad)
    assert same_bits(x.grad, product(grad, packed, state, transposed=True))
    assert error(bias.grad, grad.double().sum((0, 1))) < torch.finfo(dtype).eps
    assert [tensor.data_ptr() for tensor in saved] == [packed.data_ptr()]


def test_the_bias_alone_can_need_a_gradient(device):
    packed, state = quantized(16, 64, device)
    bias = torch.zeros(16, device=device, requires_grad=True)
    product(torch.randn(64, device=device), packed, state, bias).sum().backward()
    assert torch.equal(bias.grad, torch.ones_like(bias))


def test_double_backward(device):
    packed, state = quantized(48, 64, device)
    weight = F.dequantize_4bit(packed, state)
    x = torch.randn(3, 64, device=device, requires_grad=True)

    def second_derivative(layer):
        (first,) = torch.autograd.grad(layer(x).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    assert (
        error(second_derivative(lambda x: product(x, packed, state)), second_derivative(lambda x: x @ weight.t()))
        < 1e-5
    )


def test_autocast_sets_the_dtype_and_leaves_the_scales_alone(device):
    packed, state = quantized(64, 256, device, nested=False)
    x = torch.randn(4, 256, device=device, requires_grad=True)
    bias = torch.randn(64, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        result = product(x, packed, state, bias, compute_dtype=torch.float16)
        assert F.dequantize_4bit(packed, state).dtype == torch.float32
    assert same_bits(result, product(x.bfloat16(), packed, state, bias.bfloat16()))
    result.sum().backward()
    assert x.grad.dtype == bias.grad.dtype == torch.float32
