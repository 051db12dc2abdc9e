"""Frozen embeddings that decode only the rows asked for."""

from typing import Any

import torch
from torch import Tensor

from bnb_ops.functional.quant_state import NESTED_BLOCKSIZE_4BIT
from bnb_ops.nn._layer_4bit import Layer4bit
from bnb_ops.nn._layer_int8 import LayerInt8
from bnb_ops.nn.params_4bit import Params4bit
from bnb_ops.nn.params_int8 import Int8Params


class Embedding8bit(LayerInt8, torch.nn.Embedding):
    """Load dense weights into it, then send it to a device, which quantizes them. Results are in `dtype`."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.dtype = self.weight.dtype
        self.weight = Int8Params(self.weight.data, requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if weight.is_floating_point() or (absmax := self._absmax_for(weight)) is None:
            raise self._not_quantized()
        return torch.ops.bnb.embedding_int8.default(input, weight, absmax, self.dtype)


class Embedding4bit(Layer4bit, torch.nn.Embedding):
    """Load dense weights into it, then send it to a device, which quantizes them. Results are in `dtype`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.dtype = self.weight.dtype
        self.weight = Params4bit(
            self.weight.data, compress_statistics=False, quant_type=quant_type, quant_storage=quant_storage
        )

    def _dense_shape(self, name: str) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def forward(self, input: Tensor) -> Tensor:
        state = self._state_for(self.weight)
        nested = state.nested_arguments(NESTED_BLOCKSIZE_4BIT)
        return torch.ops.bnb.embedding_4bit.default(
            input, self.weight, state.absmax, *state.shape, state.blocksize, state.quant_type, self.dtype, *nested
        )


class _EmbeddingOfOneType(Embedding4bit):
    _quant_type: str

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, dtype, self._quant_type, quant_storage, device)


class EmbeddingNF4(_EmbeddingOfOneType):
    _quant_type = "nf4"


class EmbeddingFP4(_EmbeddingOfOneType):
    _quant_type = "fp4"
