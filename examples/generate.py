"""Loads a small model in NF4, and generates beside its 16-bit original."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import bnb_ops

bnb_ops.hf.enable()

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
NF4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


def first_available(names: list[str]) -> str:
    for name in names[:-1]:
        try:
            AutoTokenizer.from_pretrained(name)
            return name
        except OSError as error:
            print(f"Cannot fetch {name}: {error}")
    return names[-1]


def report(label: str, model, tokenizer, prompt: str, tokens: int) -> None:
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    settings = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    model.generate(**inputs, max_new_tokens=4, **settings)  # warms up
    start = time.perf_counter()
    new = model.generate(**inputs, max_new_tokens=tokens, **settings)[0, inputs.input_ids.shape[1] :].tolist()
    speed = len(new) / (time.perf_counter() - start)
    # The state dict includes the scales, and may name a tied weight twice.
    stored = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    print(f"\n{label}: {sum(stored.values()) / 1e6:.0f} MB, {speed:.1f} tokens/s")
    print(tokenizer.decode(new, skip_special_tokens=True).strip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face name, or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    name = args.model or first_available(MODELS)
    tokenizer = AutoTokenizer.from_pretrained(name)
    native_bf16 = args.device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if native_bf16 else torch.float16
    print(f"{name} on {args.device}")
    for label, config in (("NF4", NF4), (str(dtype).removeprefix("torch."), None)):
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, device_map=args.device, quantization_config=config
        )
        report(label, model, tokenizer, args.prompt, args.tokens)


if __name__ == "__main__":
    main()
