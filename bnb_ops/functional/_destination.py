"""The `out` and `absmax` arguments, which name a tensor to fill."""

from torch import Tensor


def check_destination(name: str, destination: Tensor | None, result: Tensor) -> None:
    if destination is not None and (destination.shape != result.shape or destination.dtype != result.dtype):
        raise ValueError(
            f"{name} is {destination.dtype} {list(destination.shape)}, "
            f"but the result is {result.dtype} {list(result.shape)}"
        )


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    check_destination("out", out, result)
    return result if out is None else out.copy_(result)


def deliver_quantized(
    codes: Tensor, scales: Tensor, out: Tensor | None, absmax: Tensor | None
) -> tuple[Tensor, Tensor]:
    check_destination("absmax", absmax, scales)
    return deliver(codes, out), deliver(scales, absmax)
