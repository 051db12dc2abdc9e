"""Large tensors, many threads, long runs, exhausted memory and forks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bnb_ops
from bnb_ops import functional as F
from support import error, run_python, same_bits


@pytest.mark.large
@pytest.mark.parametrize("rows", [2**15 - 1, 2**15, 2**15 + 1])
def test_tensors_past_two_to_the_31(device, rows):
    pattern = torch.randn(2**16 + 77, device=device).bfloat16()
    weight = pattern.repeat(rows)[: rows << 16].view(rows, 2**16)
    ends = [0, rows - 2, rows - 1]
    part, x = weight[ends], torch.randn(20, 2**16, device=device).bfloat16()

    packed, state = F.quantize_nf4(weight)
    small = F.quantize_nf4(part)
    assert same_bits(packed.view(rows, -1)[ends].view(-1, 1), small[0])
    assert same_bits(F.dequantize_4bit(packed, state)[ends], F.dequantize_4bit(*small))
    for m in (1, 20) if device == "cuda" else (1,):
        assert error(bnb_ops.matmul_4bit(x[:m], packed, state)[:, ends], bnb_ops.matmul_4bit(x[:m], *small)) < 0.01
    if rows == 2**15:
        state.shape = torch.Size([128, 4096, 4096])
        routes, first = torch.tensor([[127, 0]], device=device), x[:1, None, :4096]
        expected = torch.stack(
            [first[0, 0].float() @ F.dequantize_4bit(packed, state)[e].float().t() for e in (127, 0)]
        )
        assert error(F.grouped_linear_4bit(first, routes, packed, state)[0], expected) < 0.01
    del packed, state

    codes, absmax, _ = torch.ops.bnb.quantize_int8(weight)
    small = torch.ops.bnb.quantize_int8(part)[:2]
    assert same_bits(codes[ends], small[0])
    assert error(torch.ops.bnb.linear_int8(x, codes, absmax)[:, ends], torch.ops.bnb.linear_int8(x, *small)) < 0.01
    del codes

    codes, absmax = torch.ops.bnb.quantize_int8_columns(weight)
    small = torch.ops.bnb.quantize_int8_columns(weight[:, -3:])
    assert all(map(same_bits, (codes[:, -3:], absmax[-3:]), small))
    del codes

    assert same_bits(
        F.dequantize_blockwise(*F.quantize_blockwise(weight))[ends], F.dequantize_blockwise(*F.quantize_blockwise(part))
    )
    if device == "cuda":
        for parameter in (weight, part):
            parameter.grad = parameter.clone()
            bnb_ops.optim.Adam8bit([parameter], lr=0.1).step()
        assert same_bits(weight[ends], part)


def small_model(device):
    int8 = bnb_ops.nn.Linear8bitLt(256, 64, has_fp16_weights=False, threshold=1.0)
    return torch.nn.Sequential(torch.nn.Linear(64, 128), bnb_ops.nn.LinearNF4(128, 256), int8).to(device)


def test_threads_share_one_model(device):
    model = small_model(device).requires_grad_(False)
    inputs = [torch.randn(rows, 64, device=device) for rows in (1, 9, 70, 300)] * 16
    expected = list(map(model, inputs))
    with ThreadPoolExecutor(8) as pool:
        assert all(map(same_bits, pool.map(model, inputs), expected))


def test_graphs_replayed_together_do_not_disturb_each_other(cuda):
    int8 = bnb_ops.nn.Linear8bitLt(512, 2048, has_fp16_weights=False, threshold=1.0)
    model = torch.nn.Sequential(bnb_ops.nn.LinearNF4(8192, 512), int8).to(cuda, torch.bfloat16).requires_grad_(False)
    runs = []
    for rows in (1, 24, 100, 100):
        x, graph = torch.randn(rows, 8192, device=cuda).bfloat16(), torch.cuda.CUDAGraph()
        expected = model(x)
        with torch.cuda.graph(graph):
            runs.append((graph, torch.cuda.Stream(), x, model(x), expected))
    for graph, stream, *_ in runs * 50:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(same_bits(result, expected) for *_, result, expected in runs)


def test_a_layer_runs_on_a_gpu_that_is_not_the_current_one(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model, x = small_model("cuda:0"), torch.randn(4, 64, device="cuda:0")
    expected = model(x)
    assert error(model.to("cuda:1")(x.to("cuda:1")), expected) < 1e-5
    assert torch.cuda.current_device() == 0


def test_running_out_of_memory_leaves_the_process_usable(device):
    weight = F.quantize_nf4(torch.randn(1 << 18, 32, device=device))
    x = torch.randn(1, 32, device=device)
    expected = bnb_ops.matmul_4bit(x, *weight)
    with pytest.raises(RuntimeError, match=r"out of memory|allocate memory|not enough memory"):
        bnb_ops.matmul_4bit(x.expand(1 << 29, 32), *weight)
    assert same_bits(bnb_ops.matmul_4bit(x, *weight), expected)


def test_ten_thousand_steps_leak_nothing(device):
    """Counts bytes in use, Python's too. Resident memory wanders by megabytes, as the heap's gaps move."""
    script = """
        import gc, sys, psutil, torch, bnb_ops
        from test_load import small_model
        device = sys.argv[1]
        model, x = small_model(device), torch.randn(2, 64, device=device)
        optimizer = bnb_ops.optim.PagedAdamW8bit(model[0].parameters())

        def held_after(steps):
            for _ in range(steps):
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            gc.collect()
            heap = psutil.heap_info()
            return torch.tensor([heap.heap_used + heap.mmap_used, torch.cuda.memory_allocated()])

        before = held_after(500)
        print(*(held_after(10_000) - before).tolist())
    """
    on_host, on_gpu = map(int, run_python(script, device, PYTHONMALLOC="malloc").stdout.split())
    assert on_gpu == 0
    assert on_host < 8 * 10_000  # the smallest allocation takes 16 bytes


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_cpu_kernels_work_after_a_fork():
    script = """
        import os, signal, torch, bnb_ops
        from bnb_ops import functional as F
        torch.set_num_threads(2)
        weight, x = torch.randn(1024, 1024), torch.randn(100, 1024)

        def work():
            return [bnb_ops.matmul_4bit(x[:rows], *F.quantize_nf4(weight)) for rows in (1, 100)]

        expected = work()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(not all(torch.allclose(a, b, atol=1e-3) for a, b in zip(work(), expected)))
        assert os.wait()[1] == 0
    """
    run_python(script)
