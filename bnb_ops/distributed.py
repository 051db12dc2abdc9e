"""Tensor parallelism for 4-bit layers, as styles for `parallelize_module`. Other layers get torch's own styles."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor, parallel

from bnb_ops.functional.four_bit import linear_4bit, stored_state
from bnb_ops.functional.quant_state import QuantState
from bnb_ops.functional.slices import narrow_4bit
from bnb_ops.nn import Linear4bit, Params4bit

__all__ = ["ColwiseParallel", "RowwiseParallel"]


class _ShardedLinear4bit(Linear4bit):
    """`weight` is this rank's slice. Checkpoints get it as a DTensor, so that they hold the whole."""

    mesh: DeviceMesh
    split_dim: int
    style: Any
    bias: Any

    def forward(self, x: Tensor) -> Tensor:
        by_outputs = self.split_dim == 0
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, self.style.input_layouts, run_check=False)
        x = x.redistribute(placements=[Replicate() if by_outputs else Shard(-1)])
        local = x.to_local(grad_placements=[Partial()] if by_outputs else None)
        bias = self.bias.to_local() if by_outputs and self.bias is not None else None
        part = linear_4bit(local, self.weight, self._state_for(self.weight), bias, self.compute_dtype)
        layout: Placement = Shard(part.dim() - 1) if by_outputs else Partial()
        result: Any = DTensor.from_local(part, self.mesh, [layout], run_check=False)
        result = result.redistribute(placements=self.style.output_layouts)
        if not by_outputs and self.bias is not None:
            result = result + self.bias.to(result.dtype)
        return result.to_local() if self.style.use_local_output else result

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        whole = self._state_for(self.weight).moved(self.weight.device)
        rows, whole.shape = whole.shape[0], torch.Size(self._dense_shape("weight"))
        destination.update({f"{prefix}weight.{key}": value for key, value in whole.as_dict(packed=True).items()})
        for key in (f"{prefix}weight", f"{prefix}weight.absmax"):
            matrix = destination[key].view(rows, -1)
            destination[key] = DTensor.from_local(matrix, self.mesh, [Shard(self.split_dim)], run_check=False)

    def _restored(self, name: str, data: Any, statistics: dict[str, Any], device: torch.device, clone: bool) -> Any:
        def whole(tensor: Tensor) -> Tensor:
            return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

        data = whole(data).to(device)
        state = stored_state(data, {key: whole(value) for key, value in statistics.items()}, device)
        if state.shape != (shape := self._dense_shape(name)):
            raise ValueError(f"it has shape {list(state.shape)}, but the layer's is {list(shape)}")
        return _own_slice(data, state, self.mesh, self.split_dim)


def _own_slice(packed: Tensor, state: QuantState, mesh: DeviceMesh, split_dim: int) -> Params4bit:
    size, ranks = state.shape[split_dim], mesh.size()
    if size % ranks:
        raise ValueError(f"a 4-bit weight of shape {list(state.shape)} cannot be split evenly {ranks} ways")
    part = size // ranks
    packed, state = narrow_4bit(packed, state, split_dim, part * mesh.get_local_rank(), part)
    return Params4bit(packed, False, state, state.blocksize, False, state.quant_type, bnb_quantized=True)


def _parallelize(layer: Any, mesh: DeviceMesh, split_dim: int, style: Any) -> torch.nn.Module:
    if isinstance(layer, _ShardedLinear4bit):
        raise ValueError("this layer is already split")
    state = layer._state_for(layer.weight).moved(mesh.device_type, clone=True)
    packed = layer.weight.data.to(mesh.device_type)
    if style.src_data_rank is not None:  # as in torch's styles, one rank's weight is the one that counts
        entries = state.as_dict(packed=True) if mesh.get_local_rank() == style.src_data_rank else {}
        message = [{key: value.cpu() for key, value in entries.items()}]
        torch.distributed.broadcast_object_list(message, group=mesh.get_group(), group_src=style.src_data_rank)
        torch.distributed.broadcast(packed := packed.clone(), group=mesh.get_group(), group_src=style.src_data_rank)
        state = stored_state(packed, message[0], packed.device)
    layer.weight = _own_slice(packed, state, mesh, split_dim)  # which may refuse, before anything is changed
    layer.__class__ = _ShardedLinear4bit
    vars(layer).update(mesh=mesh, split_dim=split_dim, style=style)
    if layer.bias is not None:
        layout = Shard(0) if split_dim == 0 else Replicate()
        bias = distribute_tensor(layer.bias, mesh, [layout], src_data_rank=style.src_data_rank)
        layer.bias = torch.nn.Parameter(bias, layer.bias.requires_grad)
    return layer


class ColwiseParallel(parallel.ColwiseParallel):
    """Each rank gets a share of the outputs."""

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if isinstance(module, Linear4bit):
            return _parallelize(module, device_mesh, 0, self)
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """Each rank gets a share of the inputs."""

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if isinstance(module, Linear4bit):
            return _parallelize(module, device_mesh, 1, self)
        return super()._apply(module, device_mesh)
