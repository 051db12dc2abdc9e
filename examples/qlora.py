"""Fine-tunes LoRA adapters on a 4-bit model, with an 8-bit optimizer, until it can recite a text. Needs peft."""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import bnb_ops

bnb_ops.hf.enable()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save", type=Path, help="a folder for the adapters")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=nf4, device_map=device)
    base.gradient_checkpointing_enable()
    model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")).train()
    optimizer = bnb_ops.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=2e-3)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text(encoding="utf-8")
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=256).input_ids.to(device)
    for step in range(args.steps):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")

    recited = model.eval().generate(tokens[:, :8], max_new_tokens=40, do_sample=False)
    print(tokenizer.decode(recited[0], skip_special_tokens=True))
    if args.save:
        model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
