"""Mixtures of experts through transformers and peft."""

import pytest

from models import MIXTURES, save_mixture
from support import under


@pytest.fixture
def folder(tmp_path):
    for kind in MIXTURES:
        save_mixture(kind, tmp_path / kind)
    return tmp_path


@pytest.mark.parametrize(("config", "share", "tolerance"), [("nf4", 0.30, 1e-5), ("int8", 0.53, 0.1)])
def test_they_shrink_generate_save_and_reload(device, folder, config, share, tolerance):
    script = """
        import copy, pickle, pytest
        folder, device, config, share, tolerance = sys.argv[1:]
        for kind in MIXTURES:
            source, saved = f"{folder}/{kind}", f"{folder}/saved"
            model = load(source, device, globals()[config]())
            assert stored_bytes(model) < float(share) * stored_bytes(dense := load(source, device)), kind
            expected = logits(model)
            distance, shared_routes = compare_mixtures(model, dense)
            assert distance < 0.3 and shared_routes > 0.7, (kind, distance, shared_routes)  # a quarter by chance
            prompt = torch.arange(3, 9, device=device)[None]
            assert model.generate(prompt, min_new_tokens=4, max_new_tokens=4).shape == (1, 10)

            for _ in range(2):
                with pytest.warns(UserWarning, match="bitsandbytes cannot run it"):
                    model.save_pretrained(saved := saved + "-again")
                model = load(saved, device)
                assert model.config.bnb_ops_quantized_experts and same_bits(logits(model), expected), kind
            assert same_bits(logits(copy.deepcopy(model).to("cpu").to(device)), expected)
            experts = model.model.layers[0].mlp.experts
            assert pickle.loads(pickle.dumps(experts)).state_dict().keys() == experts.state_dict().keys()

            exact = load(source, device, globals()[config](), torch.float32)
            quantized = logits(exact)
            assert error(logits(exact.dequantize()), quantized) < float(tolerance), kind
            assert not hasattr(exact.config, "bnb_ops_quantized_experts")
    """
    under("bnb_ops", script, folder, device, config, share, tolerance)


@pytest.mark.parametrize("config", ["nf4", "int8"])
def test_adapters_on_the_experts_match_dense_ones_and_train(device, folder, config):
    script = """
        import peft
        folder, device, config = sys.argv[1:]
        stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        for kind in MIXTURES:
            def adapted(model, **settings):
                torch.manual_seed(0)
                lora = peft.LoraConfig(r=4, target_modules=["o_proj"], target_parameters=stacks, **settings)
                return peft.get_peft_model(model, lora)

            def quantized(dtype=torch.float32):
                return load(f"{folder}/{kind}", device, globals()[config](), dtype)

            if config == "nf4":
                ours, dense = (adapted(m, init_lora_weights=False) for m in (quantized(), quantized().dequantize()))
                peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(dense))
                assert error(logits(ours), logits(dense)) < 1e-4, kind

            model = adapted(peft.prepare_model_for_kbit_training(quantized(torch.bfloat16))).train()
            trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
            optimizer = bnb_ops.optim.AdamW8bit([p for name, p in trained.items() if "experts" in name], lr=1e-2)
            tokens, losses, before = torch.arange(3, 15, device=device)[None], [], logits(model)
            for _ in range(8):
                with torch.autocast(device, torch.bfloat16):
                    losses.append(model(tokens, labels=tokens).loss)
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
            assert losses[-1] < 0.8 * losses[0], (kind, losses)

            after = logits(model.eval())
            model.merge_adapter()
            model.unmerge_adapter()
            merged = model.merge_and_unload()
            assert merged.model.layers[0].mlp.experts.down_proj.element_size() == 1
            assert error(logits(merged), after) < error(before, after) / 3, kind

        everything = peft.get_peft_model(quantized(), peft.LoraConfig(r=4, target_modules="all-linear"))
        assert logits(everything).isfinite().all()
    """
    under("bnb_ops", script, folder, device, config)


@pytest.mark.parametrize("config", ["nf4", "int8"])
def test_a_mixture_compiles_whole(device, tmp_path, config):
    save_mixture("qwen3_moe", tmp_path)
    script = """
        model = load(*sys.argv[1:3], globals()[sys.argv[3]]())
        assert same_bits(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))
    """
    under("bnb_ops", script, tmp_path, device, config)


def test_dense_experts_stay_readable_by_bitsandbytes(device, tmp_path):
    save_mixture("mixtral", tmp_path / "dense")
    save = """
        folder, device = sys.argv[1:]
        bnb_ops.hf.enable(dense_experts=True)
        model = load(f"{folder}/dense", device, nf4())
        model.save_pretrained(f"{folder}/saved")
        torch.save(logits(model), f"{folder}/logits.pt")
        bnb_ops.hf.enable(dense_experts=False)
    """
    read = """
        folder, device = sys.argv[1:]
        assert error(logits(load(f"{folder}/saved", device)), torch.load(f"{folder}/logits.pt")) < 0.05
    """
    under("bnb_ops", save + read, tmp_path, device)
    under("bitsandbytes", read, tmp_path, device)


@pytest.mark.parametrize("config", ["nf4", "int8"])
def test_experts_that_transformers_4_quantized_apart_load(device, folder, config):
    script = """
        import bnb_ops.nn as nn
        from safetensors.torch import load_file, save_file
        folder, device, config = sys.argv[1:]
        for kind in ("mixtral", "qwen3_moe"):
            source, old = f"{folder}/{kind}", f"{folder}/old"
            bnb_ops.hf.enable(dense_experts=False)
            expected = logits(load(source, device, globals()[config](bnb_4bit_use_double_quant=False)))
            bnb_ops.hf.enable(dense_experts=True)
            load(source, device, globals()[config](bnb_4bit_use_double_quant=False)).save_pretrained(old)
            entries = load_file(f"{old}/model.safetensors")
            for key in [key for key in entries if ".experts." in key and ".experts.3." not in key]:
                sizes = entries[key].shape[::-1]
                if config == "int8":
                    layer = nn.Linear8bitLt(*sizes, False, has_fp16_weights=False)
                else:
                    layer = nn.LinearNF4(*sizes, False, compress_statistics=False)
                layer.weight.data = entries[key]
                entries |= layer.to("cpu").state_dict(prefix=key.removesuffix("weight"))
            save_file(entries, f"{old}/model.safetensors")

            model = load(old, device)
            assert error(logits(model), expected) < 0.02, kind
            model.save_pretrained(f"{folder}/new")
            assert same_bits(logits(load(f"{folder}/new", device)), logits(model))
    """
    under("bnb_ops", script, folder, device, config)
