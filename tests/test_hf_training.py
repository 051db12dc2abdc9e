"""Adapters and Trainer on quantized models."""

import pytest

from models import save_llama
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
        if device == "cuda" or config == "nf4":  # accelerate sends int8 weights through a GPU
            accelerate.cpu_offload(model, torch.device(device))
            tokens = torch.arange(3, 15, device=device)[None]
            assert all(same_bits(model(tokens).logits, expected) for _ in range(2))
    """
    under("bnb_ops", script, tmp_path, device, config)


def test_a_4bit_checkpoint_spills_to_disk(tmp_path):
    save_llama(tmp_path / "dense")
    script = """
        import pytest
        folder = sys.argv[1]
        spill = {"max_memory": {"cpu": 330_000}, "offload_folder": f"{folder}/offload"}
        model = load(f"{folder}/dense", "cpu", nf4(llm_int8_enable_fp32_cpu_offload=True))
        model.save_pretrained(f"{folder}/nf4")
        spilled = load(f"{folder}/nf4", "auto", **spill)
        assert "disk" in spilled.hf_device_map.values() and libraries_of(spilled) == {"bnb_ops"}
        assert all(same_bits(spilled(torch.arange(3, 15)[None]).logits, logits(model)) for _ in range(2))
        with pytest.raises(ValueError, match="quantized and offloaded to disk in one load"):
            load(f"{folder}/dense", "auto", nf4(llm_int8_enable_fp32_cpu_offload=True), **spill)
    """
    under("bnb_ops", script, tmp_path)
