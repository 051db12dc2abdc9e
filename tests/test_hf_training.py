"""Adapters and Trainer on quantized models."""

import pytest

from models import save_llama, save_mixture
from support import under

configs = pytest.mark.parametrize("config", ["nf4", "int8"])


@configs
def test_adapters_train_and_merge(device, tmp_path, config):
    save_llama(tmp_path)
    script = """
        import peft
        folder, device, config = sys.argv[1:]
        for dora in (False, True):
            model = peft.prepare_model_for_kbit_training(load(folder, device, globals()[config]()))
            model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", use_dora=dora))
            optimizer = bnb_ops.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=1e-2)
            tokens, losses = torch.arange(3, 15, device=device)[None], []
            before = logits(model)
            for _ in range(8):
                with torch.autocast(device, torch.bfloat16):
                    losses.append(model.train()(tokens, labels=tokens).loss)
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
            assert losses[-1] < 0.8 * losses[0], losses

            # Merging quantizes again, so it is judged against how far the adapter moved the model.
            adapted = logits(model.eval())
            moved = error(before, adapted)
            model.merge_adapter()
            assert error(logits(model), adapted) < moved / 4
            model.unmerge_adapter()
            merged = model.merge_and_unload()
            assert libraries_of(merged) == {"bnb_ops"} and error(logits(merged), adapted) < moved / 4
    """
    under("bnb_ops", script, tmp_path, device, config)


@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
def test_merging_quantizes_the_sum_with_the_same_settings(device, storage):
    script = """
        import peft
        from bnb_ops import functional as F
        device, storage = sys.argv[1], getattr(torch, sys.argv[2])
        settings = {"blocksize": 128, "compress_statistics": True, "quant_type": "nf4", "quant_storage": storage}
        model = torch.nn.Sequential(bnb_ops.nn.Linear4bit(256, 128))
        model[0].weight = bnb_ops.nn.Params4bit(torch.randn(128, 256).bfloat16(), **settings)
        model.to(device).is_loaded_in_4bit = True
        model[0].weight._private = object()
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["0"], init_lora_weights=False))
        lora = model[0]

        for step, sign in ((adapted.merge_adapter, 1), (adapted.unmerge_adapter, -1), (adapted.merge_and_unload, 1)):
            old = lora.base_layer.weight
            total = F.dequantize_4bit(old, old.quant_state) + sign * lora.get_delta_weight("default")
            packed, state = F.quantize_4bit(total, **settings)
            step()
            assert same_bits(lora.base_layer.weight, packed) and lora.base_layer.weight.quant_state == state
    """
    under("bnb_ops", script, device, storage)


def test_trainer_builds_each_optimizer_and_resumes(device, tmp_path):
    save_llama(tmp_path / "model")
    script = """
        from transformers import Trainer, TrainingArguments
        folder, device = sys.argv[1:]
        data = [{"input_ids": row, "labels": row} for row in torch.arange(3, 67).view(8, 8)]

        def train(name, resume=None):
            settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": device == "cpu"}
            arguments = TrainingArguments(f"{folder}/{name}", optim=name, report_to=[], **settings)
            trainer = Trainer(load(f"{folder}/model", device, dtype=torch.float32), arguments, train_dataset=data)
            trainer.train(resume)
            return trainer.model, trainer.optimizer.optimizer

        for family in ("adamw", "paged_adamw", "lion", "paged_lion", "ademamix", "paged_ademamix", "rmsprop_bnb"):
            model, optimizer = train(name := f"{family}_8bit")
            assert isinstance(optimizer, bnb_ops.optim.optimizer.Optimizer8bit)
            assert optimizer.state[model.lm_head.weight]["state1"].dtype == torch.uint8
            assert optimizer.state[model.get_input_embeddings().weight]["state1"].dtype == torch.float32
            resumed, _ = train(name, f"{folder}/{name}/checkpoint-2")
            assert same_bits(resumed.lm_head.weight, model.lm_head.weight), name

        others = {"adamw_bnb_8bit": torch.uint8, "ademamix": torch.float32, "rmsprop_bnb": torch.float32}
        wide = ("paged_adamw", "lion", "paged_lion", "paged_ademamix", "rmsprop_bnb")
        for name, dtype in (others | {f"{family}_32bit": torch.float32 for family in wide}).items():
            model, optimizer = train(name)
            assert isinstance(optimizer, bnb_ops.optim.optimizer.Optimizer8bit)
            assert optimizer.state[model.lm_head.weight]["state1"].dtype == dtype, name
    """
    under("bnb_ops", script, tmp_path, device)


@configs
def test_offloading_and_compiling_a_whole_model(device, tmp_path, config):
    save_llama(tmp_path)
    script = """
        import accelerate
        folder, device, config = sys.argv[1:]
        model = load(folder, device, globals()[config]())
        expected = logits(model)
        assert same_bits(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), expected)
        accelerate.cpu_offload(model, device)
        tokens = torch.arange(3, 15, device=device)[None]
        assert all(same_bits(model(tokens).logits, expected) for _ in range(2))
    """
    under("bnb_ops", script, tmp_path, device, config)


@configs
def test_a_model_spills_to_disk_whether_it_is_saved_quantized_or_dense(device, tmp_path, config):
    save_llama(tmp_path / "llama", num_hidden_layers=8)
    save_mixture("mixtral", tmp_path / "mixtral", num_hidden_layers=8)
    script = """
        folder, device, config = sys.argv[1:]
        # What spills is quantized on the CPU, whose mean of the scales may differ from a GPU's in its last bit.
        nested = {"bnb_4bit_use_double_quant": device == "cpu"}
        settings = globals()[config](llm_int8_enable_fp32_cpu_offload=True, **nested)
        tokens = torch.arange(3, 15, device=device)[None]
        for name in ("llama", "mixtral"):
            model = load(f"{folder}/{name}", device, globals()[config](**nested))
            model.save_pretrained(f"{folder}/saved")
            change_config(f"{folder}/saved", quantization_config=settings.to_dict())
            room = {0 if device == "cuda" else "cpu": int(0.7 * stored_bytes(model))}
            for source, given in (("saved", None), (name, settings)):
                spilled = load(f"{folder}/{source}", "auto", given, max_memory=room, offload_folder=f"{folder}/offload")
                assert {p.device.type for p in spilled.parameters() if not p.is_floating_point()} == {device, "meta"}
                assert all(same_bits(spilled(tokens).logits, logits(model)) for _ in range(2))
    """
    under("bnb_ops", script, tmp_path, device, config)


@configs
def test_a_whole_model_trains_under_inductor_with_one_graph_for_every_length(device, tmp_path, config):
    save_llama(tmp_path, num_hidden_layers=1)
    script = """
        import peft
        folder, device, config = sys.argv[1:]
        adapters = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(load(folder, device, globals()[config](), torch.float32), adapters).train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")

        def gradient(model, tokens):
            loss = model(tokens, labels=tokens, use_cache=False).loss
            return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, trained)])

        for length in (9, 9, 9, 40):
            tokens = torch.randint(512, (2, length), device=device)
            torch._dynamo.mark_dynamic(tokens, 1)  # with dynamic=True, torch 2.11 crashes on dense models too
            assert error(gradient(compiled, tokens), gradient(model, tokens)) < (1e-3 if config == "nf4" else 0.03)
        counts = torch._dynamo.utils.counters
        assert counts["stats"]["unique_graphs"] == 1, counts
        assert device == "cpu" or not counts["inductor"]["cudagraph_skips"], counts
    """
    under("bnb_ops", script, tmp_path, device, config)
