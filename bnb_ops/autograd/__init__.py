"""The products under the names that bitsandbytes programs import. Their gradients are in C++."""

from bnb_ops.autograd import _functions as _functions
