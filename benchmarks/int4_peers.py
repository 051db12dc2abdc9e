"""Other 4-bit layers. Theirs is an easier format: evenly spaced codes, repacked, with a scale for 128 weights."""

import torch

GROUP = 128


class TorchInt4(torch.nn.Module):
    def __init__(self, dense: torch.nn.Linear) -> None:
        super().__init__()
        (n, k), device = dense.weight.shape, dense.weight.device
        if device.type == "cuda":
            packed = torch._convert_weight_to_int4pack(
                torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device), 8
            )
        else:
            packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k), dtype=torch.int32), 1)
        self.register_buffer("packed", packed)
        self.register_buffer("scales", dense.weight.new_empty(k // GROUP, n, 2).uniform_(0, 0.01))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        product = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        return product(x, self.packed, GROUP, self.scales)


def gemlite_layer(dense: torch.nn.Linear) -> torch.nn.Module:
    import gemlite

    (n, k), weight = dense.weight.shape, dense.weight
    dtype = gemlite.DType.BF16 if weight.dtype == torch.bfloat16 else gemlite.DType.FP16
    layer = gemlite.GemLiteLinear(
        4, group_size=GROUP, in_features=k, out_features=n, input_dtype=dtype, output_dtype=dtype
    )
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=weight.device)
    scales = weight.new_empty(n * k // GROUP, 1).uniform_(0, 0.01)
    layer.pack(codes, scales, torch.full_like(scales, 8), None)
    return layer


PEERS = {"torch-int4": TorchInt4, "gemlite": gemlite_layer}
