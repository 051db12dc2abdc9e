"""Work goes on the current stream and never waits for the host, so it can be captured."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bnb_ops
from bnb_ops import functional as F
from support import same_bits

pytestmark = pytest.mark.usefixtures("cuda")


def everything(weight, x):
    packed, state = F.quantize_nf4(weight, compress_statistics=True)
    results = [F.dequantize_4bit(packed, state), F.dequantize_blockwise(*F.quantize_blockwise(weight))]
    codes, absmax, _ = torch.ops.bnb.quantize_int8(weight)
    results.append(torch.cat([torch.ops.bnb.linear_int8(x[:rows], codes, absmax, 3.5) for rows in (1, 40, len(x))]))
    stack = F.quantize_nf4(weight.view(16, 128, 2048), scale_search=True)
    routes = x[:, :16].argsort(stable=True)[:, :4]
    results.append(torch.cat([F.grouped_linear_4bit(x[:m, None], routes[:m], *stack) for m in (1, 40, len(x))]))
    int8_stack = codes.view(16, 128, 2048), absmax
    results.append(torch.ops.bnb.grouped_linear_int8(x[:40, None], routes[:40], *int8_stack))
    results += [bnb_ops.matmul_4bit(x[:40].float(), packed, state), F.int8_linear_matmul(codes[:9], codes)]
    results.append(F.int8_mm_dequant(results[-1], absmax[:9], absmax))
    for rows in (1, 16, 100, len(x)):
        y = x[:rows]
        for _ in range(3):  # each kernel may start early, yet reads what the one before wrote
            y = bnb_ops.matmul_4bit(y, packed, state)
        results.append(y)
    return results


def draw():
    return torch.randn(2048, 2048, device="cuda").div(45).bfloat16(), torch.randn(1500, 2048, device="cuda").bfloat16()


def stepwise(weight, x):
    packed, state = F.quantize_nf4(weight, compress_statistics=True)
    for _ in range(3):
        torch.cuda.synchronize()
        x = bnb_ops.matmul_4bit(x, packed, state)
    return x


def test_a_replay_sees_new_inputs():
    static = draw()
    everything(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = everything(*static)
    for _ in range(3):
        fresh = draw()
        torch._foreach_copy_(static, fresh)
        graph.replay()
        assert all(map(same_bits, results, everything(*fresh)))
        assert all(same_bits(y, stepwise(fresh[0], fresh[1][: len(y)])) for y in results[-4:])


def test_a_side_stream_waits_for_its_own_slow_kernel():
    fresh = draw()
    expected = everything(*fresh)
    late = [torch.zeros_like(tensor) for tensor in fresh]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        torch._foreach_copy_(late, fresh)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = everything(*late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(map(same_bits, results, expected))


def test_threads_with_their_own_streams_give_the_same_bits():
    arguments = draw()
    expected = everything(*arguments)
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(map(same_bits, everything(*arguments), expected))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))
