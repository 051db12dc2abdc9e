"""Models and measures for the scripts that the Hugging Face tests run."""

import json
import pydoc_data.topics
from contextlib import ExitStack
from pathlib import Path

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from support import DATA, error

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


MIXTURES = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 192},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 32},
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 192, "first_k_dense_replace": 0, "n_group": 1}
    | {"topk_group": 1, "q_lora_rank": 64, "kv_lora_rank": 32, "v_head_dim": 32}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
}


def save_mixture(kind, folder, **sizes):
    torch.manual_seed(0)
    sizes = TINY | {"vocab_size": 64, "num_key_value_heads": 4, "num_experts_per_tok": 2} | MIXTURES[kind] | sizes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes), dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.02)
    model.save_pretrained(folder)


def save_tokenizer(folder):
    words = ["<end>", *sorted(set((DATA / "gettysburg.txt").read_text().lower().split()))]
    tokenizer = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "<end>"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>").save_pretrained(folder)


def change_config(folder, **entries):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def stored_bytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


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


def compare_mixtures(model, leader):
    """The error on the leader's routes, and the share of them that the model chose too.

    Rounding may send a token to another expert, which says nothing about the experts' accuracy."""
    routes, shared = [], []

    def replay(_, inputs):
        shared.append((inputs[1][:, :, None] == routes[0][0][:, None]).any(-1))
        return inputs[0], *routes.pop(0)

    with ExitStack() as hooks:
        for own, leading in zip(model.model.layers, leader.model.layers, strict=True):
            record = leading.mlp.experts.register_forward_pre_hook(lambda _, inputs: routes.append(inputs[1:]))
            hooks.enter_context(record)
            hooks.enter_context(own.mlp.experts.register_forward_pre_hook(replay))
        led = logits(leader)
        return error(logits(model), led), torch.cat(shared).float().mean().item()


def libraries_of(model):
    """The packages that the model's quantized layers come from."""
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    return {type(layer).__module__.partition(".")[0] for layer in layers} - {"torch"}


def real_model():
    for name in REAL_MODELS:
        try:
            return name, AutoTokenizer.from_pretrained(name)
        except OSError:
            continue
    raise OSError(f"none of {REAL_MODELS} can be fetched")


@torch.no_grad()
def perplexity(model, tokenizer):
    """Over twelve windows of the Python reference: int8 rounding alone moves that of one window by about 1%."""
    text = " ".join(pydoc_data.topics.topics.values())
    tokens = tokenizer(text, max_length=12 * 512, truncation=True, return_tensors="pt").input_ids.to(model.device)
    return torch.stack([model(window, labels=window).loss for window in tokens.split(512, 1)]).mean().exp().item()
