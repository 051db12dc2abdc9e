"""One transformers and peft script under each library: loading, compiled generation and a QLoRA step."""

import argparse
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from benchmarks import timing
from benchmarks.report import Table

LIBRARIES = ("bnb_ops", "bitsandbytes", "dense")
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
SMALL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "vocab_size": 4096}
TOKENS = 64
NF4 = {
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": "bfloat16",
}


def llama_config(device: str):
    from transformers import LlamaConfig

    return LlamaConfig(**(LLAMA_8B if device == "cuda" else SMALL), num_attention_heads=32, num_key_value_heads=8)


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


def loader(config, device: str, dtype: torch.dtype, quantization: dict | None):
    from transformers import BitsAndBytesConfig, LlamaForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    settings = {"config": config, "state_dict": random_checkpoint(config), "dtype": dtype, "device_map": device}
    if quantization:
        settings["quantization_config"] = BitsAndBytesConfig(**quantization)
    return partial(LlamaForCausalLM.from_pretrained, None, **settings)


def generator(model):
    if hasattr(model, "hf_quantizer"):  # bitsandbytes' quantizer would refuse to compile
        type(model.hf_quantizer).is_compileable = True
    prompt = torch.randint(1000, (1, 8), device=model.device)
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    return partial(model.generate, prompt, cache_implementation="static", **settings)


def trainer(model, autocast: bool):
    import bitsandbytes
    import peft

    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = bitsandbytes.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad])

    def step(tokens: torch.Tensor) -> None:
        with torch.autocast(model.device.type, torch.bfloat16, autocast):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training_figures(model, lengths: list[int], device: str) -> dict[str, float]:
    step, figures = trainer(model, autocast=True), {}
    for length in lengths:
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        tokens = torch.randint(1000, (1, length), device=device)
        figures[f"step of {length} tokens, ms"] = timing.eager([partial(step, tokens)], device, 3) / 1e3
        figures[f"peak at {length}, GB"] = torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else None
    return figures


def measure(library: str, args: argparse.Namespace, together, turn) -> dict:
    """Libraries compile side by side, and are timed one at a time."""
    load = loader(llama_config(args.device), args.device, torch.bfloat16, None if library == "dense" else NF4)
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


def _run_under(library: str, job, args: argparse.Namespace, together, turn):
    try:
        if library == "bnb_ops":
            import bnb_ops

            bnb_ops.hf.enable()
        import bitsandbytes

        assert bitsandbytes.nn.Linear4bit.__module__.startswith("bnb_ops") == (library == "bnb_ops")
        return job(library, args, together, turn)
    except threading.BrokenBarrierError:  # another process has the cause
        return None
    except BaseException:
        together.abort()
        raise


def under_each(libraries: tuple[str, ...], job, args: argparse.Namespace) -> list:
    """`enable()` cannot be undone, so each library has a process. They share a barrier and a lock."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(libraries), context) as pool:
        shared = manager.Barrier(len(libraries)), manager.Lock()
        futures = [pool.submit(_run_under, library, job, args, *shared) for library in libraries]
        return [future.result() for future in futures]


def whole_jobs(args: argparse.Namespace) -> Table:
    table = Table("A Llama through transformers and peft")
    for row in under_each(LIBRARIES, measure, args):
        table.add(row)
    return table
