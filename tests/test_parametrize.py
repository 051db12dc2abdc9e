"""Any parameter in 4 bits."""

import copy
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bnb_ops import functional as F
from bnb_ops.nn.parametrize import replace_parameter_4bit, replace_parameter_4bit_prequantized
from support import error, same_bits


class Experts(torch.nn.Module):
    def __init__(self, device, count=3):
        super().__init__()
        self.stack = torch.nn.Parameter(torch.randn(count, 64, 64, device=device) / 8)
        self.seen = []

    def forward(self, x):
        if not torch.compiler.is_compiling():
            assert self.stack is self.stack, "decoded twice in one forward"
            self.seen.append(weakref.ref(self.stack))
        return (x @ self.stack[0] @ self.stack[1]).tanh()


def quantized(device, **sizes):
    module = Experts(device, **sizes)
    replace_parameter_4bit(module, "stack", compress_statistics=True)
    return module


def test_it_reads_as_the_decoded_parameter(device):
    module = Experts(device)
    expected = F.dequantize_4bit(*F.quantize_nf4(module.stack.detach()))
    replace_parameter_4bit(module, "stack")
    assert same_bits(module.stack, expected)
    assert sum(p.nbytes for p in module.parameters()) == expected.numel() // 2
    x = torch.randn(2, 64, device=device)
    assert error(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x)) < 1e-6
    assert same_bits(copy.deepcopy(module).cpu().half().stack, expected.cpu().half())
    assert same_bits(module.stack, expected)
    with pytest.raises(TypeError, match="not a Parameter"):
        replace_parameter_4bit(module, "stack")


def test_a_prequantized_parameter_may_be_padded(device):
    packed, state = F.quantize_nf4(torch.randn(3, 65, device=device), quant_storage=torch.float32)
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(packed)
    replace_parameter_4bit_prequantized(module, "weight", state.as_dict(packed=True), device)
    assert same_bits(module.weight, F.dequantize_4bit(packed, state))


def test_no_decoded_weight_outlives_a_checkpointed_step(device):
    modules = [quantized(device) for _ in range(4)]
    for _ in range(2):
        x = torch.randn(2, 64, device=device, requires_grad=True)
        for module in modules:
            x = checkpoint(module, x, use_reentrant=False)
        x.sum().backward()
    assert [len(module.seen) for module in modules] == [4] * 4
    assert all(decoded() is None for module in modules for decoded in module.seen)


def test_saving_and_loading(device):
    source, target, fresh = quantized(device), quantized(device), Experts(device)
    saved = source.state_dict()
    assert {"stack", "stack.absmax", "stack.quant_state.bitsandbytes__nf4"} < set(saved)
    target.load_state_dict(saved)
    assert same_bits(target.stack, source.stack)

    fresh.stack = torch.nn.Parameter(saved.pop("stack"), requires_grad=False)
    replace_parameter_4bit_prequantized(fresh, "stack", saved, device)
    assert same_bits(fresh.stack, source.stack)

    with pytest.raises(RuntimeError, match=r"shape \[2, 64, 64\], but the parameter's is \[3, 64, 64\]"):
        target.load_state_dict(quantized(device, count=2).state_dict())
    assert same_bits(target.stack, source.stack)
