"""Quantized layers and their parameters."""

from bnb_ops.nn import modules
from bnb_ops.nn import parametrize as parametrize
from bnb_ops.nn.modules import *  # noqa: F403

__all__ = modules.__all__
