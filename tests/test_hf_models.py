"""Quantized models through transformers, beside bitsandbytes."""

import pytest
from safetensors.torch import load_file

from models import save_llama
from support import same_bits, under


def test_a_model_saved_by_either_library_loads_in_the_other(device, tmp_path):
    save_llama(tmp_path / "dense")
    configs = """
        folder, device = sys.argv[1:]
        plain_fp4 = nf4(bnb_4bit_quant_type="fp4", bnb_4bit_use_double_quant=False)
        configs = {"nested": nf4(), "plain": plain_fp4, "int8": int8()}
        configs["float"] = nf4(bnb_4bit_quant_storage=torch.bfloat16)
    """
    save = """
        for name, config in configs.items():
            model = load(f"{folder}/dense", device, config)
            assert libraries_of(model) == {LIBRARY}
            model.save_pretrained(f"{folder}/{LIBRARY}-{name}")
            torch.save(logits(model), f"{folder}/{LIBRARY}-{name}.pt")
    """
    open_others = """
        other = {"bnb_ops": "bitsandbytes", "bitsandbytes": "bnb_ops"}[LIBRARY]
        for name in configs:
            model = load(f"{folder}/{other}-{name}", device)
            assert libraries_of(model) == {LIBRARY}
            assert error(logits(model), torch.load(f"{folder}/{other}-{name}.pt")) < 0.02
            if LIBRARY == "bnb_ops":
                model.save_pretrained(f"{folder}/again-{name}")
    """
    under("bnb_ops", configs + save, tmp_path, device)
    under("bitsandbytes", configs + save + open_others, tmp_path, device)
    under("bnb_ops", configs + open_others, tmp_path, device)
    for name in ("nested", "plain", "float", "int8"):
        theirs, again = (
            load_file(tmp_path / f"{who}-{name}" / "model.safetensors") for who in ("bitsandbytes", "again")
        )
        assert theirs.keys() == again.keys()
        assert all(same_bits(theirs[key], again[key]) for key in theirs)


def test_tied_heads_conv1d_and_dequantizing(device, tmp_path):
    under(
        "bnb_ops",
        """
        from transformers import GPT2Config
        folder, device = sys.argv[1:]
        config = GPT2Config(n_embd=128, n_layer=2, n_head=4, vocab_size=512, bos_token_id=0, eos_token_id=0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        model = load(folder, device, nf4(llm_int8_skip_modules=["c_fc"]), torch.float32)
        assert model.lm_head.weight is model.transformer.wte.weight
        assert libraries_of(model) == {"bnb_ops"} and not libraries_of(model.transformer.h[0].mlp.c_fc)
        quantized = logits(model)
        assert error(quantized, logits(load(folder, device, dtype=torch.float32))) < 0.2
        assert error(logits(model.dequantize()), quantized) < 1e-5 and not libraries_of(model)
        """,
        tmp_path,
        device,
    )


def test_a_model_of_real_shape_generates_and_agrees_with_the_cpu(cuda, tmp_path):
    save_llama(tmp_path, hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
    under(
        "bnb_ops",
        """
        gpu, cpu = (load(sys.argv[1], device, nf4()) for device in ("cuda", "cpu"))
        exact = load(sys.argv[1], "cpu", nf4(), torch.float32)
        for tokens in (1, 12, 100):
            truth = logits(exact, tokens)
            errors = [error(logits(model, tokens), truth) for model in (gpu, cpu)]
            assert errors[0] < 2 * errors[1] < 0.05, errors
        prompt = torch.arange(3, 9, device="cuda")[None]
        assert gpu.generate(prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False).shape == (1, 14)
        """,
        tmp_path,
    )


@pytest.mark.hub
@pytest.mark.parametrize("config", ["nf4", "int8"])
def test_the_real_models_perplexity_matches_bitsandbytes(config):
    script = """
        name, tokenizer = real_model()
        model = load(name, "cpu", globals()[sys.argv[1]](), torch.float32)
        assert libraries_of(model) == {LIBRARY}
        print(perplexity(model, tokenizer))
    """
    ours, theirs = (float(under(library, script, config).split()[-1]) for library in ("bnb_ops", "bitsandbytes"))
    print(f"perplexity: ours {ours:.3f}, bitsandbytes {theirs:.3f}")
    assert theirs * 0.99 < ours < theirs * 1.01


@pytest.mark.parametrize("config", ["nf4", "int8"])
def test_generation_with_a_static_cache_compiles_by_itself(cuda, tmp_path, config):
    save_llama(tmp_path)
    script = """
        model = load(sys.argv[1], "cuda", globals()[sys.argv[2]]())
        prompt = torch.arange(3, 9, device="cuda")[None]
        settings = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        made = model.generate(prompt, cache_implementation="static", **settings)
        counts = torch._dynamo.utils.counters
        assert counts["stats"]["unique_graphs"] == 1 and not counts["inductor"]["cudagraph_skips"], counts
        with torch.no_grad():
            assert error(torch.cat(made.logits), model(made.sequences[:, :-1]).logits[0, 5:]) < 0.03
    """
    under("bnb_ops", script, tmp_path, config)
