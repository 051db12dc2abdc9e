"""Models and measures for the scripts that the Hugging Face tests run."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, LlamaConfig

from support import DATA

REAL_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
TINY = {
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 512,
}


def save_llama(folder, **sizes):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(LlamaConfig(**TINY | sizes), dtype=torch.bfloat16).save_pretrained(folder)


def nf4(**settings):
    defaults = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return BitsAndBytesConfig(load_in_4bit=True, **defaults | settings)


def int8(**settings):
    return BitsAndBytesConfig(load_in_8bit=True, **settings)


def load(folder, device, config=None, dtype=torch.bfloat16, **more):
    if config is not None:
        more["quantization_config"] = config
    return AutoModelForCausalLM.from_pretrained(folder, device_map=device, dtype=dtype, **more)


@torch.no_grad()
def logits(model, tokens=12):
    return model(torch.arange(3, 3 + tokens, device=model.device)[None]).logits.cpu()


def libraries_of(model):
    """The packages that the model's quantized layers come from."""
    layers = [module for module in model.modules() if type(module).__name__ in ("Linear4bit", "Linear8bitLt")]
    return {type(layer).__module__.partition(".")[0] for layer in layers}


def real_model():
    for name in REAL_MODELS:
        try:
            return name, AutoTokenizer.from_pretrained(name)
        except OSError:
            continue
    raise OSError(f"none of {REAL_MODELS} can be fetched")


@torch.no_grad()
def perplexity(model, tokenizer):
    tokens = tokenizer((DATA / "gettysburg.txt").read_text(), return_tensors="pt").input_ids.to(model.device)
    return model(tokens, labels=tokens).loss.exp().item()
