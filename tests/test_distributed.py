"""A 4-bit layer with an adapter on two gloo ranks, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import bnb_ops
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


def compare(model, wrap, whole):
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


def one_rank(rank, store):
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    compare(Adapted(torch.uint8), torch.nn.parallel.DistributedDataParallel, lambda tensor: tensor)
    compare(
        Adapted(torch.bfloat16),
        lambda model: fully_shard(model, mesh=mesh, reshard_after_forward=True),
        lambda tensor: tensor.full_tensor(),
    )
    cast = fully_shard(Adapted(torch.bfloat16), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
    with pytest.raises(RuntimeError, match=r"cast from torch\.bfloat16 to torch\.float16"):
        cast(torch.randn(4, 128))
    dist.destroy_process_group()


def test_ddp_and_fsdp_match_one_process(tmp_path):
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)
