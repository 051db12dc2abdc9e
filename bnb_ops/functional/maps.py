"""The tables that codes index."""

import torch

from bnb_ops import _runtime


def _pad_and_sort(values: torch.Tensor) -> torch.Tensor:
    return torch.cat([values, values.new_zeros(256 - len(values))]).sort().values


def create_dynamic_map(signed: bool = True, max_exponent_bits: int = 7, total_bits: int = 8) -> torch.Tensor:
    """256 ascending values: each decade below 1 is cut into half as many equal parts as the one above it."""
    if not 0 < max_exponent_bits < total_bits <= 8:
        raise ValueError(f"need 0 < max_exponent_bits < total_bits <= 8, not {max_exponent_bits} and {total_bits}")

    def centres(parts: int, decade: int) -> torch.Tensor:
        # Checkpoints hold exactly these float32 roundings.
        edges = torch.linspace(0.1, 1, parts + 1, dtype=torch.float32, device="cpu")
        return (edges[:-1] + edges[1:]) / 2 * 10.0**decade

    fewest = 2 ** (total_bits - 1 - max_exponent_bits)
    decades = [
        centres((fewest if signed else 2 * fewest) << i, i + 1 - max_exponent_bits) for i in range(max_exponent_bits)
    ]
    spare = fewest - 1
    values = torch.cat([*decades, centres(spare, 0)])
    if signed:
        values = torch.cat([values, -values])
    return _pad_and_sort(torch.cat([values, values.new_tensor([0, 1])]))


def create_linear_map(signed: bool = True, total_bits: int = 8, add_zero: bool = True) -> torch.Tensor:
    """Evenly spaced values up to 1. A signed map gives up one of them to include zero."""
    if not 1 < total_bits <= 8:
        raise ValueError(f"total_bits must be from 2 to 8, not {total_bits}")
    count = 2**total_bits - (signed and (add_zero or total_bits < 8))
    return _pad_and_sort(torch.linspace(-1 if signed else 0, 1, count, dtype=torch.float32, device="cpu"))


def create_fp8_map(
    signed: bool = True, exponent_bits: int = 5, precision_bits: int = 2, total_bits: int = 8
) -> torch.Tensor:
    """The values of a small float, scaled so that the largest is 1."""
    if not (
        0 < exponent_bits < 8 and precision_bits >= 0 and signed + exponent_bits + precision_bits == total_bits <= 8
    ):
        raise ValueError(
            f"{int(signed)} sign, {exponent_bits} exponent and {precision_bits} precision bits "
            f"must add up to total_bits, {total_bits}, with at most 8 in all and 1 to 7 for the exponent"
        )
    fractions = torch.arange(2**precision_bits, dtype=torch.float64, device="cpu") / 2**precision_bits
    # Subnormals sit two exponents lower than IEEE would put them, as in the FP4 table.
    values = torch.cat([fractions / 2, *((1 + fractions) * 2.0**exponent for exponent in range(1, 2**exponent_bits))])
    values = (values / values.max()).float()
    return _pad_and_sort(torch.cat([values, -values]) if signed else values)


def create_normal_map(offset: float = 0.9677083, use_extra_value: bool = True) -> torch.Tensor:
    """Evenly spaced quantiles of a normal distribution, out to `offset`. The defaults give NF4's values."""
    if not 0.5 < offset < 1:
        raise ValueError(f"offset must be between 0.5 and 1, not {offset}")

    def quantiles(count: int) -> torch.Tensor:
        levels = torch.linspace(offset, 0.5, count + 1, dtype=torch.float32, device="cpu")
        return torch.special.ndtri(levels[:-1].double()).float()

    values = torch.cat([quantiles(8 if use_extra_value else 7), -quantiles(7)])
    return _pad_and_sort(values / values.max())


with torch.inference_mode(False):
    _TABLES = {
        "signed": create_dynamic_map(signed=True),
        "unsigned": create_dynamic_map(signed=False),
        "nf4": torch.tensor(_runtime.nf4_values, dtype=torch.float32, device="cpu"),
        # Adding zero turns code 8's -0 into the +0 that checkpoints carry.
        "fp4": torch.tensor(_runtime.fp4_values, dtype=torch.float32, device="cpu") + 0,
    }
_on_device: dict[tuple[str, torch.device], torch.Tensor] = {}


def table(name: str, device: torch.device) -> torch.Tensor:
    """A copy of its own for a state, which programs may write to. It crosses to a device once, since that syncs."""
    if (name, device) in _on_device:
        return _on_device[name, device].clone()
    if torch.compiler.is_compiling():
        return _TABLES[name].to(device, copy=True)
    moved = _TABLES[name].to(device)
    # Under torch.func or a fake mode the result is a stand-in, which must not outlive that.
    if type(moved) is torch.Tensor and not torch._C._functorch.is_functorch_wrapped_tensor(moved):
        _on_device[name, device] = moved
    return moved.clone()


def get_4bit_type(typename: str, device: torch.device | str | None = None, blocksize: int = 64) -> torch.Tensor:
    """The 16 values of "nf4" or "fp4", by code. They are the same for every block size."""
    if typename not in ("nf4", "fp4"):
        raise ValueError(f"typename must be 'nf4' or 'fp4', not {typename!r}")
    return _TABLES[typename].to(device, copy=True)
