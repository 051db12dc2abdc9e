"""A 4-bit layer with an adapter on two gloo ranks, against one process."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module

import bnb_ops
from bnb_ops import functional as F
from bnb_ops.distributed import ColwiseParallel, RowwiseParallel
from support import error


class Adapted(torch.nn.Module):
    def __init__(self, storage):
        super().__init__()
        self.base = bnb_ops.nn.LinearNF4(128, 64, bias=False, quant_storage=storage).to("cpu")
        self.base.weight.data.view(torch.uint8)[:4] = 255  # NaN, read as a float
        self.down = torch.nn.Linear(128, 8, bias=False, dtype=torch.bfloat16)
        self.up = torch.nn.Linear(8, 64, bias=False, dtype=torch.bfloat16)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).float().square().mean()


def compare(model, wrap):
    alone, wrapped = copy.deepcopy(model), wrap(model)
    x, x_alone = (leaf.requires_grad_() for leaf in torch.randn(2, 4, 128).bfloat16().expand(2, -1, -1, -1).clone())
    loss, expected = wrapped(x[dist.get_rank()]), alone(x_alone)
    loss.backward()
    expected.backward()
    dist.all_reduce(loss := loss.detach())
    assert error(loss / 2, expected) < 1e-5
    assert error(x.grad[dist.get_rank()] / 2, x_alone.grad[dist.get_rank()]) < 1e-5
    assert error(whole(model.down.weight.grad), alone.down.weight.grad) < 2**-7
    assert torch.equal(whole(model.base.weight).view(torch.uint8), alone.base.weight.view(torch.uint8))


def split_by_outputs_then_inputs(mesh, folder):
    def mlp(seed):
        torch.manual_seed(seed)
        layers = bnb_ops.nn.LinearNF4(128, 192), torch.nn.GELU(), bnb_ops.nn.LinearNF4(192, 64)
        return torch.nn.Sequential(*layers).to("cpu")

    def split(model, **settings):  # the second layer at column 96, inside a block
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel(**settings)})

    alone, model = mlp(0), split(mlp(dist.get_rank()))
    torch.manual_seed(0)
    x = torch.randn(2, 4, 128, requires_grad=True)
    assert model[2].weight.nbytes == alone[2].weight.nbytes / 2
    result, expected = model(x), alone(x)
    assert error(result, expected) < 1e-6
    ours, theirs = (
        torch.autograd.grad(y.square().sum(), (x, m[0].bias, m[2].bias))
        for y, m in ((result, model), (expected, alone))
    )
    assert all(error(whole(a), b) < 1e-5 for a, b in zip(ours, theirs, strict=True))
    by_sequence = split(mlp(0), output_layouts=Shard(1), use_local_output=False)(x)
    assert error(by_sequence.full_tensor(), expected) < 1e-6

    checkpoint.save(model.state_dict(), checkpoint_id=folder)
    other = split(mlp(5))
    checkpoint.load(state := other.state_dict(), checkpoint_id=folder)
    other.load_state_dict(state)
    assert torch.equal(other(x), result)
    (joined := mlp(6)).load_state_dict({key: whole(value) for key, value in state.items()})
    assert error(joined(x), expected) < 1e-6

    with pytest.raises(ValueError, match="blocks of 64"):
        parallelize_module(bnb_ops.nn.LinearNF4(96, 8).to("cpu"), mesh, RowwiseParallel())


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def one_rank(rank, store):
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    compare(Adapted(torch.uint8), torch.nn.parallel.DistributedDataParallel)
    compare(
        Adapted(torch.bfloat16),
        lambda model: fully_shard(model, mesh=mesh, reshard_after_forward=True),
    )
    try:
        compare(Adapted(torch.uint8), lambda model: fully_shard(model, mesh=mesh, reshard_after_forward=True))
    except RuntimeError as refusal:  # from a torch that shards only floats
        assert "floating point" in str(refusal)  # noqa: PT017
    cast = fully_shard(Adapted(torch.bfloat16), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
    with pytest.raises(RuntimeError, match=r"cast from torch\.bfloat16 to torch\.float16"):
        cast(torch.randn(4, 128))
    split_by_outputs_then_inputs(mesh, store.parent / "checkpoint")
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo may abort if the interpreter exits under its threads


def test_ddp_fsdp_and_tensor_parallelism_match_one_process(tmp_path):
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)


@pytest.mark.parametrize("cut", [(0, 64, 64), (0, 3, 5), (1, 128, 128), (1, 0, 96), (-1, 96, 160)])
@pytest.mark.parametrize("blocksize", [64, 1024])
def test_a_slice_decodes_to_exactly_its_part(device, cut, blocksize):
    weight = F.quantize_nf4(torch.randn(128, 256, device=device), blocksize=blocksize, compress_statistics=True)
    assert torch.equal(F.dequantize_4bit(*F.narrow_4bit(*weight, *cut)), F.dequantize_4bit(*weight).narrow(*cut))
