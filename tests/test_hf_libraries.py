"""trl, diffusers and encoder-decoders, in 4 and 8 bits."""

import importlib.util

import pytest

from models import save_llama, save_tokenizer
from support import under

pytestmark = pytest.mark.parametrize("config", ["nf4", "int8"])


def need(library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")


def test_an_sft_run_learns(device, tmp_path, config):
    need("trl")
    save_llama(tmp_path)
    save_tokenizer(tmp_path)
    script = """
        import datasets, peft, trl
        folder, device, config = sys.argv[1:]
        settings = trl.SFTConfig(
            f"{folder}/run", optim="paged_adamw_8bit", learning_rate=1e-2, max_steps=10, logging_steps=1, report_to=[],
            use_cpu=device == "cpu", per_device_train_batch_size=2,
        )
        trainer = trl.SFTTrainer(
            load(folder, device, globals()[config]()),
            settings,
            train_dataset=datasets.Dataset.from_dict({"text": ["four score and seven years ago our fathers"] * 4}),
            peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
        )
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert libraries_of(trainer.model) == {"bnb_ops"} and losses[-1] < 0.85 * losses[0], losses
    """
    under("bnb_ops", script, tmp_path, device, config)


def test_a_diffusion_pipeline_draws_saves_and_reloads(cuda, tmp_path, config):
    """diffusers refuses to quantize without a GPU."""
    need("diffusers")
    script = """
        import diffusers
        folder, device, config = sys.argv[1:]
        Denoiser = diffusers.DiTTransformer2DModel
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2, "sample_size": 8}
        Denoiser(**sizes, in_channels=4, out_channels=4).save_pretrained(f"{folder}/dense")
        vae = diffusers.AutoencoderKL().to(device).eval()

        def draw(denoiser):
            pipeline = diffusers.DiTPipeline(denoiser, vae, diffusers.DDIMScheduler())
            noise = torch.Generator().manual_seed(0)
            return torch.from_numpy(pipeline([7], generator=noise, num_inference_steps=3, output_type="np").images)

        def denoiser(name, **settings):
            return Denoiser.from_pretrained(f"{folder}/{name}", torch_dtype=torch.float32, **settings)

        chosen = {"load_in_8bit": True} if config == "int8" else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
        model = denoiser("dense", quantization_config=diffusers.BitsAndBytesConfig(**chosen))
        picture = draw(model)
        assert libraries_of(model) == {"bnb_ops"} and error(picture, draw(denoiser("dense").to(device))) < 0.2
        for name in ("saved", "again"):
            model.save_pretrained(f"{folder}/{name}")
            model = denoiser(name)
            assert libraries_of(model) == {"bnb_ops"} and same_bits(draw(model), picture)
        assert error(draw(model.dequantize()), picture) < 0.05 and not libraries_of(model)
    """
    under("bnb_ops", script, tmp_path, cuda, config)


def test_encoder_decoders_generate_save_and_reload(device, tmp_path, config):
    script = """
        from transformers import AutoModelForSeq2SeqLM as Model, BartConfig, T5Config
        folder, device, config = sys.argv[1:]
        sizes = {"d_model": 64, "vocab_size": 256, "decoder_start_token_id": 0}
        t5 = T5Config(**sizes, d_ff=128, d_kv=16, num_layers=2, num_heads=4)
        bart = BartConfig(**sizes, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=128, decoder_ffn_dim=128)
        tokens = torch.arange(3, 15, device=device)[None]
        for architecture in (t5, bart):
            dense = Model.from_config(architecture).to(device).eval()
            dense.save_pretrained(f"{folder}/dense")
            model = Model.from_pretrained(f"{folder}/dense", device_map=device, quantization_config=globals()[config]())
            model.save_pretrained(f"{folder}/saved")
            again = Model.from_pretrained(f"{folder}/saved", device_map=device)
            exact, ours, reloaded = (m(tokens, decoder_input_ids=tokens).logits for m in (dense, model, again))
            assert libraries_of(again) == {"bnb_ops"} and error(ours, exact) < 0.3 and same_bits(reloaded, ours)
            assert again.generate(tokens, min_new_tokens=4, max_new_tokens=4).shape == (1, 5)
    """
    under("bnb_ops", script, tmp_path, device, config)
