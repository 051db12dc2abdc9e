"""The products at the path by which bitsandbytes programs and pickles know them."""

from torch import Tensor

from bnb_ops.functional.four_bit import matmul_4bit
from bnb_ops.functional.int8 import MatmulLtState, matmul
from bnb_ops.functional.quant_state import QuantState

__all__ = ["MatMul4Bit", "MatMul8bitLt", "MatmulLtState", "matmul", "matmul_4bit"]


class MatMul4Bit:
    @staticmethod
    def apply(A: Tensor, B: Tensor, out: Tensor | None, bias: Tensor | None, quant_state: QuantState) -> Tensor:
        return matmul_4bit(A, B, quant_state, out, bias)


class MatMul8bitLt:
    @staticmethod
    def apply(
        A: Tensor, B: Tensor, out: Tensor | None = None, bias: Tensor | None = None, state: MatmulLtState | None = None
    ) -> Tensor:
        return matmul(A, B, out, state, bias=bias)
