"""What the sweep times: each operator under either library, at any drawn size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import bnb_ops
from benchmarks import floor, layers_4bit, layers_int8, timing
from benchmarks.draws import Settings, changed

ours, theirs = torch.ops.bnb, torch.ops.bitsandbytes


@dataclass
class Case:
    public: Callable[..., partial]  # of a library and the settings: the call through its Python API
    floor: Callable[[Settings], float]
    sizes: str = "nk"  # those that the work is proportional to
    raw: Callable[[Settings], tuple[timing.Call, timing.Call]] | None = None  # through `torch.ops`: ours, theirs
    # Only bitsandbytes' 4-bit layer and decoders can be captured.
    interfaces: tuple[str, ...] = ("module", "op", "compiled")


def _random(s: Settings, *shape: int) -> torch.Tensor:
    values = torch.randn(s.shift + torch.Size(shape).numel(), device=s.device, dtype=s.dtype)
    return values[s.shift :].view(shape)


def _layer_4bit(library, s: Settings) -> partial:
    layer = layers_4bit.quantized_layer(library, layers_4bit.dense_layer(s.n, s.k, s), s)
    repacks = s.dtype == torch.bfloat16 and layers_4bit.peer_repacks(s.n, s.k, s.blocksize)
    return partial(layer.train(not repacks), _random(s, s.m, s.k))


def _raw_4bit(s: Settings) -> tuple[timing.Call, timing.Call]:
    call = _layer_4bit(bnb_ops, s)
    (x,), packed, state = call.args, call.func.weight.data, call.func.quant_state
    outer, code, offset = state.nested_arguments(256)
    absmax, *nesting = (state.absmax,) if s.plain else (outer, None, state.absmax, code, offset)
    kind = s.blocksize, s.quant_type
    return (
        partial(ours.linear_4bit.default, x, packed, state.absmax, s.n, s.k, *kind, outer, code, offset),
        partial(theirs.gemm_4bit.default, x, packed, [s.n, s.k], absmax, *kind, *nesting),
    )


def _layer_int8(library, s: Settings) -> partial:
    x = _random(s, s.m, s.k)
    x[:, :: s.k // s.outliers] = 20
    return partial(layers_int8.quantized_layer(library, layers_4bit.dense_layer(s.n, s.k, s)), x)


def _raw_int8(s: Settings) -> tuple[timing.Call, timing.Call]:
    call = _layer_int8(bnb_ops, s)
    (x,), weight, absmax = call.args, call.func.weight.data, call.func.weight.SCB

    def in_two_steps() -> object:
        codes, scales, columns = theirs.int8_vectorwise_quant.default(x.half(), 6.0)
        return theirs.int8_mixed_scaled_mm.default(x, codes, weight, scales, absmax, columns)

    return partial(ours.linear_int8.default, x, weight, absmax, 6.0), in_two_steps


def _trained(forward: Callable[..., partial], library, s: Settings) -> partial:
    call = forward(library, s)
    return partial(timing.forward_and_backward, call.func, *call.args)


def _experts(library, s: Settings) -> partial:
    if library is not bnb_ops:
        raise NotImplementedError
    weight = bnb_ops.functional.quantize_4bit(_random(s, 8, s.n, s.k), **_format(s, "4bit"))
    routes = torch.rand(s.m, 8, device=s.device).topk(2).indices
    return partial(bnb_ops.functional.grouped_linear_4bit, _random(s, s.m, 1, s.k), routes, *weight)


def _format(s: Settings, codec: str) -> dict:
    four_bit = {"quant_type": s.quant_type, "compress_statistics": not s.plain}
    return {"blocksize": s.blocksize} | (four_bit if codec == "4bit" else {})


def _encode(codec: str, library, s: Settings) -> partial:
    return partial(getattr(library.functional, f"quantize_{codec}"), _random(s, s.n, s.k), **_format(s, codec))


def _decode(codec: str, library, s: Settings) -> partial:
    return partial(getattr(library.functional, f"dequantize_{codec}"), *_encode(codec, library, s)())


def _rows(name: str, library, s: Settings) -> partial:
    weight = _random(changed(s, dtype=torch.float16), s.n, s.k)  # all that bitsandbytes takes on a GPU
    arguments = [weight] if name == "quant" else ours.quantize_int8(weight)[:2]
    return partial(getattr(library.functional, f"int8_vectorwise_{name}"), *arguments)


def _raw_codec(name: str, s: Settings) -> tuple[timing.Call, timing.Call]:
    x, code = _random(s, s.n, s.k), bnb_ops.functional.create_dynamic_map().to(s.device)
    kind = s.blocksize, s.quant_type
    nibbles = ours.quantize_4bit(x, *kind)[:2]
    blocks = (*ours.quantize_blockwise(x, code, s.blocksize)[:2], code, s.blocksize, s.dtype)
    rows, half = ours.quantize_int8(x)[:2], x.half()
    our_arguments, their_name, their_arguments = {
        "quantize_4bit": ((x, *kind), name, (x, *kind, torch.uint8)),
        "dequantize_4bit": ((*nibbles, x.shape, *kind, s.dtype), name, (*nibbles, *kind, x.shape, s.dtype)),
        "quantize_blockwise": ((x, code, s.blocksize), name, (x, code, s.blocksize)),
        "dequantize_blockwise": (blocks, name, blocks),
        "quantize_int8": ((half,), "int8_vectorwise_quant", (half,)),
        "dequantize_int8": ((*rows, torch.float32), "int8_vectorwise_dequant", rows),
    }[name]
    return (
        partial(getattr(ours, name).default, *our_arguments),
        partial(getattr(theirs, their_name).default, *their_arguments),
    )


def _integers(s: Settings, rows: int) -> torch.Tensor:
    return torch.randint(-127, 128, (rows, s.k), dtype=torch.int8, device=s.device)


def _integer_product(library, s: Settings) -> partial:
    return partial(library.functional.int8_linear_matmul, _integers(s, s.m), _integers(s, s.n))


def _scaled_sums(library, s: Settings) -> partial:
    scales = (torch.rand(size, device=s.device) for size in (s.n, s.k))
    return partial(library.functional.int8_mm_dequant, _integers(s, s.n).int(), *scales)


def _both_ways(library, s: Settings) -> partial:
    return partial(library.functional.int8_double_quant, _random(s, s.n, s.k).half())


def _embedding(kind: str, library, s: Settings) -> partial:
    layer = getattr(library.nn, kind)(s.n, s.k, dtype=s.dtype, device="meta")
    layer.weight = type(layer.weight)(_random(s, s.n, s.k).cpu(), False, **layer.weight.__dict__)
    return partial(layer.to(s.device), torch.randint(s.n, (s.m,), device=s.device))


def _parameter(s: Settings) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(_random(s, s.n, s.k))
    parameter.grad = _random(s, s.n, s.k)
    return parameter


def _step(kind: str, library, s: Settings) -> partial:
    return partial(getattr(library.optim, kind)([_parameter(s)]).step)


def _first_state(s: Settings) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    optimizer = bnb_ops.optim.AdamW8bit([parameter := _parameter(s)])
    optimizer.step()
    keys = ("step", "state1", "state2", "absmax1", "absmax2", "qmap1", "qmap2")
    return parameter.data, parameter.grad, [optimizer.state[parameter][key] for key in keys]


def _update(library, s: Settings) -> partial:
    p, g, (_, *state) = _first_state(s)
    arguments = ("adam", g, p, *state[:2], 0.9, 0.999, 0.0, 0.0, 1e-8, 2, 1e-3, *state[4:], *state[2:4], 0.0)
    return partial(library.functional.optimizer_update_8bit_blockwise, *arguments)


def _raw_update(s: Settings) -> tuple[timing.Call, timing.Call]:
    p, g, (_, *state) = _first_state(s)
    lists = [p], [g], [], *([tensor] for tensor in state[:4])
    return (
        partial(ours.optimizer_step.default, *lists, *state[4:], "adam", 1e-3, (0.9, 0.999), 1e-8, 0.0, step=2),
        partial(theirs.optimizer_update_8bit_blockwise.default, *_update(bnb_ops, s).args, 1.0),
    )


def _product(weight_bytes: float, passes: int, s: Settings) -> float:
    return passes * floor.product(int(s.n * s.k * weight_bytes), 2 * s.m * s.n * s.k, s.device, s.dtype)


def _traffic(floats: int, other_bytes: float, rows: str = "n") -> Callable[[Settings], float]:
    return lambda s: floor.traffic(getattr(s, rows) * s.k * (floats * s.dtype.itemsize + other_bytes), s.device)


def _codec(name: str, public: Callable[..., partial], code_bytes: float) -> dict[str, Case]:
    interfaces = _EVERY if name in ("dequantize_4bit", "dequantize_blockwise") else Case.interfaces
    return {name: Case(public, _traffic(1, code_bytes), "nk", partial(_raw_codec, name), interfaces)}


_EVERY = (*Case.interfaces, "captured")
_UNCOMPILED = ("module", "captured")
PRODUCTS = {
    "Linear4bit": Case(_layer_4bit, partial(_product, 0.52, 1), "mnk", _raw_4bit, _EVERY),
    "Linear4bit, backward": Case(partial(_trained, _layer_4bit), partial(_product, 0.52, 2), "mnk", None, _UNCOMPILED),
    "Linear8bitLt": Case(_layer_int8, partial(_product, 1, 1), "mnk", _raw_int8),
    "Linear8bitLt, backward": Case(partial(_trained, _layer_int8), partial(_product, 1, 2), "mnk", None, ("module",)),
}
OTHERS = {
    "8 experts": Case(_experts, partial(_product, 0.52, 2), "mnk", None, _UNCOMPILED),
    **_codec("quantize_4bit", partial(_encode, "4bit"), 0.5),
    **_codec("dequantize_4bit", partial(_decode, "4bit"), 0.5),
    **_codec("quantize_blockwise", partial(_encode, "blockwise"), 1),
    **_codec("dequantize_blockwise", partial(_decode, "blockwise"), 1),
    **_codec("quantize_int8", partial(_rows, "quant"), 1),
    **_codec("dequantize_int8", partial(_rows, "dequant"), 1),
    "int8_linear_matmul": Case(_integer_product, partial(_product, 1, 1), "mnk", None, ("module",)),
    "int8_mm_dequant": Case(_scaled_sums, _traffic(0, 6), interfaces=("module",)),
    "int8_double_quant": Case(_both_ways, _traffic(1, 2), interfaces=("module",)),
    "EmbeddingNF4": Case(
        partial(_embedding, "EmbeddingNF4"), _traffic(1, 0.5, "m"), "mk", None, ("module", "compiled")
    ),
    "Embedding8bit": Case(
        partial(_embedding, "Embedding8bit"), _traffic(1, 1, "m"), "mk", None, ("module", "compiled")
    ),
    "AdamW8bit": Case(partial(_step, "AdamW8bit"), _traffic(3, 4), interfaces=("module",)),
    "Lion32bit": Case(partial(_step, "Lion32bit"), _traffic(3, 8), interfaces=("module",)),
    "optimizer_update_8bit_blockwise": Case(_update, _traffic(3, 4), raw=_raw_update, interfaces=("module", "op")),
}
