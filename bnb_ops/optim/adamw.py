"""AdamW."""

from bnb_ops.optim.adam import Adam


class AdamW(Adam, defaults={"weight_decay": 1e-2}):
    """Adam with decoupled weight decay, applied after the update."""


class AdamW8bit(AdamW, optim_bits=8, keeps=("optim_bits",)):
    """With 8-bit state."""


class AdamW32bit(AdamW, optim_bits=32, keeps=("optim_bits",)):
    """With 32-bit state."""


class PagedAdamW(AdamW, is_paged=True):
    """With state that the GPU may page out."""


class PagedAdamW8bit(AdamW, optim_bits=8, is_paged=True, keeps=("optim_bits",)):
    """With paged 8-bit state."""


class PagedAdamW32bit(AdamW, optim_bits=32, is_paged=True, keeps=("optim_bits",)):
    """With paged 32-bit state."""
