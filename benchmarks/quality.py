"""What 4 bits cost real language models, with and without scale search."""

import argparse
import pydoc_data.topics

import torch

import bnb_ops
from benchmarks.report import Table

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "distilbert/distilgpt2"]
WINDOW = 512


def windows(tokenizer, count: int, device: str) -> torch.Tensor:
    """Evenly spaced over the Python language reference, which comes with the interpreter."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device).unfold(0, WINDOW, WINDOW)
    return tokens[:: len(tokens) // count][:count]


@torch.no_grad()
def quality(args: argparse.Namespace) -> Table:
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    table = Table(f"{args.rows[0]} windows of {WINDOW} tokens")
    nested = {"bnb_4bit_quant_type": args.quant_type, "bnb_4bit_use_double_quant": not args.plain}
    for name in args.models or MODELS:
        models = {"dense": AutoModelForCausalLM.from_pretrained(name, dtype=args.dtype, device_map=args.device)}
        for label, search in (("plain", False), ("searched", True)):
            bnb_ops.hf.enable(scale_search=search)
            settings = BitsAndBytesConfig(load_in_4bit=True, **nested)
            models[label] = AutoModelForCausalLM.from_pretrained(
                name, dtype=args.dtype, device_map=args.device, quantization_config=settings
            )
        losses, divergences = torch.zeros(2, len(models), args.rows[0])
        for i, tokens in enumerate(windows(AutoTokenizer.from_pretrained(name), args.rows[0], args.device)):
            logs = [model(tokens[None]).logits[0, :-1].float().log_softmax(-1) for model in models.values()]
            for j, log in enumerate(logs):
                losses[j, i] = torch.nn.functional.nll_loss(log, tokens[1:])
                divergences[j, i] = torch.nn.functional.kl_div(log, logs[0], reduction="batchmean", log_target=True)
        row = {f"perplexity, {label}": f"{loss.mean().exp():.2f}" for label, loss in zip(models, losses, strict=True)}
        row |= {f"KL, {label}": f"{kl.mean():.4f}" for label, kl in list(zip(models, divergences, strict=True))[1:]}
        table.add({"model": name} | row)
    return table
