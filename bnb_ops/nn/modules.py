"""Every layer, at the path by which bitsandbytes programs and pickles know it."""

from bnb_ops.nn.linear_4bit import Linear4bit, LinearFP4, LinearNF4
from bnb_ops.nn.params_4bit import Params4bit

__all__ = ["Linear4bit", "LinearFP4", "LinearNF4", "Params4bit"]
