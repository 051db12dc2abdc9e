"""A GPU kernel that does nothing but read."""

import torch
import triton
import triton.language as tl


@triton.jit
def _read(words, count, SPAN: tl.constexpr):
    index = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    values = tl.load(words + index, mask=index < count, other=0)
    # Never true of the test data, but the compiler cannot know that and drop the loads.
    tl.store(words + index, values, mask=values == -1)


def read_all(words: torch.Tensor) -> None:
    _read[(triton.cdiv(len(words), 4096),)](words, len(words), SPAN=4096, num_warps=8)
