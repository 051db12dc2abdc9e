"""Generation with a transformers Llama of random weights, its linear layers swapped for each library's."""

import argparse
import copy
from functools import partial

import bitsandbytes
import torch

import bnb_ops
from benchmarks import layers_4bit, layers_int8, timing
from benchmarks.hugging_face import llama_config
from benchmarks.report import Table

TOKENS = 12
CONTEXT = 256


def with_layers(dense: torch.nn.Module, convert) -> torch.nn.Module:
    model = copy.deepcopy(dense, {id(parameter): parameter for parameter in dense.parameters()})
    for name, module in list(model.model.named_modules()):
        if type(module) is torch.nn.Linear:
            model.model.set_submodule(name, convert(module))
    return model


def generated_per_second(model, batch: int, device: str) -> float:
    prompt = torch.randint(1000, (batch, 1), device=device)
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    return batch * TOKENS / timing.eager([partial(model.generate, prompt, **settings)], device) * 1e6


def captured_per_second(model, batch: int) -> float:
    from transformers import StaticCache

    tokens = torch.randint(1000, (batch, 1), device=model.device)
    inputs = {
        "past_key_values": StaticCache(model.config, CONTEXT),
        "position_ids": torch.zeros_like(tokens),
        "attention_mask": torch.zeros(batch, 1, 1, CONTEXT, device=model.device, dtype=model.dtype),
    }
    return batch / timing.captured([partial(model, tokens, **inputs)], least=1) * 1e6


@torch.no_grad()
def generation(args: argparse.Namespace) -> Table:
    from transformers import AutoModelForCausalLM

    table = Table("Generation, tokens/s")
    with torch.device(args.device):
        dense = AutoModelForCausalLM.from_config(llama_config(args.device), dtype=args.dtype).eval()
    converters = {
        "dense": lambda layer: layer,
        "bnb_ops 4-bit": partial(layers_4bit.quantized_layer, bnb_ops, args=args),
        "bitsandbytes 4-bit": partial(layers_4bit.quantized_layer, bitsandbytes, args=args),
        "bnb_ops int8": partial(layers_int8.quantized_layer, bnb_ops),
        "bitsandbytes int8": partial(layers_int8.quantized_layer, bitsandbytes),
    }
    for name, convert in converters.items():
        model = with_layers(dense, convert).eval()
        row = {
            "layers": name,
            f"generate, batch {args.rows[0]}": generated_per_second(model, args.rows[0], args.device),
        }
        for batch in args.rows if args.device == "cuda" else ():
            # bitsandbytes' int8 layer waits for the host, so it cannot be captured.
            row[f"captured step, batch {batch}"] = (
                None if name == "bitsandbytes int8" else captured_per_second(model, batch)
            )
        table.add(row)
    return table
