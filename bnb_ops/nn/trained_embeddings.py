"""Embeddings that keep 32-bit optimizer state, since their rare rows suffer most from 8 bits."""

from typing import Any

import torch
from torch import Tensor

from bnb_ops.optim.overrides import GlobalOptimManager


class Embedding(torch.nn.Embedding):
    """Takes `torch.nn.Embedding`'s arguments, and starts from a Xavier-uniform weight."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ask_for_32_bits()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._ask_for_32_bits()

    def _ask_for_32_bits(self) -> None:
        GlobalOptimManager.get_instance().register_module_override(self, "weight", {"optim_bits": 32})

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()


class StableEmbedding(Embedding):
    """An `Embedding` followed by a layer norm, which runs in its own dtype."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.norm = torch.nn.LayerNorm(self.embedding_dim, device=self.weight.device)

    def forward(self, input: Tensor) -> Tensor:
        return self.norm(super().forward(input).to(self.norm.weight.dtype)).to(self.weight.dtype)
