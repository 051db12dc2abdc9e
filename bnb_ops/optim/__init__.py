"""Optimizers with 8-bit, 32-bit and paged state."""

from bnb_ops.optim.adagrad import Adagrad, Adagrad8bit, Adagrad32bit
from bnb_ops.optim.adam import Adam, Adam8bit, Adam32bit, PagedAdam, PagedAdam8bit, PagedAdam32bit
from bnb_ops.optim.adamw import AdamW, AdamW8bit, AdamW32bit, PagedAdamW, PagedAdamW8bit, PagedAdamW32bit
from bnb_ops.optim.ademamix import (
    AdEMAMix,
    AdEMAMix8bit,
    AdEMAMix32bit,
    PagedAdEMAMix,
    PagedAdEMAMix8bit,
    PagedAdEMAMix32bit,
)
from bnb_ops.optim.lamb import LAMB, LAMB8bit, LAMB32bit
from bnb_ops.optim.lars import LARS, LARS8bit, LARS32bit, PytorchLARS
from bnb_ops.optim.lion import Lion, Lion8bit, Lion32bit, PagedLion, PagedLion8bit, PagedLion32bit
from bnb_ops.optim.overrides import GlobalOptimManager
from bnb_ops.optim.rmsprop import RMSprop, RMSprop8bit, RMSprop32bit
from bnb_ops.optim.sgd import SGD, SGD8bit, SGD32bit
