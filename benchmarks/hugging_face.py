"""One transformers and peft script under each library: loading, compiled generation and a QLoRA step."""

import argparse
import multiprocessing
import time
from functools import partial

import torch

from benchmarks import timing
from benchmarks.model import LLAMA_8B, SMALL
from benchmarks.report import Table

LIBRARIES = ("bnb_ops", "bitsandbytes", "dense")
TOKENS = 64


def random_checkpoint(config) -> dict[str, torch.Tensor]:
    """On the host. Weights of one shape share their memory."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).state_dict().items()}
    drawn = {shape: torch.randn(shape[-1] * 1024).mul(0.02).bfloat16() for shape in set(shapes.values())}
    drawn = {
        shape: row.repeat(shape.numel() // len(row) + 1)[: shape.numel()].view(shape) for shape, row in drawn.items()
    }
    return {name: drawn[shape] for name, shape in shapes.items()}


def loader(library: str, device: str):
    from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    config = LlamaConfig(**(LLAMA_8B if device == "cuda" else SMALL), num_attention_heads=32, num_key_value_heads=8)
    settings = {
        "config": config,
        "state_dict": random_checkpoint(config),
        "dtype": torch.bfloat16,
        "device_map": device,
    }
    if library != "dense":
        settings["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype="bfloat16",
        )
    return partial(LlamaForCausalLM.from_pretrained, None, **settings)


def generator(model):
    if hasattr(model, "hf_quantizer"):  # bitsandbytes' quantizer would refuse to compile
        type(model.hf_quantizer).is_compileable = True
    prompt = torch.randint(1000, (1, 8), device=model.device)
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    return partial(model.generate, prompt, cache_implementation="static", **settings)


def training_figures(model, lengths: list[int], device: str) -> dict[str, float]:
    import bitsandbytes
    import peft

    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = bitsandbytes.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad])

    def step(tokens: torch.Tensor) -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    figures = {}
    for length in lengths:
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        tokens = torch.randint(1000, (1, length), device=device)
        figures[f"step of {length} tokens, ms"] = timing.eager([partial(step, tokens)], device, 3) / 1e3
        figures[f"peak at {length}, GB"] = torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else None
    return figures


def measure(library: str, args: argparse.Namespace, together, turn) -> dict:
    """Libraries compile side by side, and are timed one at a time."""
    if library == "bnb_ops":
        import bnb_ops

        bnb_ops.hf.enable()
    import bitsandbytes

    assert bitsandbytes.nn.Linear4bit.__module__.startswith("bnb_ops") == (library == "bnb_ops")
    load = loader(library, args.device)
    torch.zeros((), device=args.device)
    together.wait()
    with turn:
        start = time.perf_counter()
        model = load()
        timing.synchronize(args.device)
        row = {"library": library, "load, s": time.perf_counter() - start}
    together.wait()
    generate = generator(model)
    generate()
    together.wait()
    with turn:
        row["compiled generate, tokens/s"] = TOKENS / timing.eager([generate], args.device, 3) * 1e6
        torch.compiler.reset()
        return row | training_figures(model, args.rows, args.device)


def _measure_or_release(library: str, args: argparse.Namespace, together, turn) -> dict:
    try:
        return measure(library, args, together, turn)
    except BaseException:
        together.abort()
        raise


def whole_jobs(args: argparse.Namespace) -> Table:
    from concurrent.futures import ProcessPoolExecutor

    table = Table("A Llama through transformers and peft")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(LIBRARIES), context) as pool:
        shared = manager.Barrier(len(LIBRARIES)), manager.Lock()
        for future in [pool.submit(_measure_or_release, library, args, *shared) for library in LIBRARIES]:
            table.add(future.result())
    return table
