"""`bnb-ops quantize`."""

import sys

import pytest
from safetensors.torch import load_file, save_file

from models import change_config, save_llama, save_tokenizer
from support import COMMAND, run_python, under


@pytest.fixture
def model(tmp_path):
    save_llama(tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("options", [["--scale-search"], ["--format", "int8"]])
def test_bitsandbytes_loads_the_output(device, model, options):
    out = model.parent / "größe 4"
    assert "MB of weights became" in run_python(COMMAND, "quantize", model, out, "--device", device, *options).stdout
    assert sorted(model.parent.iterdir()) == [out, model]
    script = """
        source, out, device = sys.argv[1:]
        model = load(out, device)
        assert libraries_of(model) == {"bitsandbytes"} and error(logits(model), logits(load(source, device))) < 0.2
        if getattr(model, "is_loaded_in_4bit", False):
            assert model.model.layers[0].mlp.up_proj.weight.quant_state.offset.abs() < 0.01  # scales of both signs
        assert AutoTokenizer.from_pretrained(out)("seven years") == AutoTokenizer.from_pretrained(source)("seven years")
    """
    under("bitsandbytes", script, model, out, device)


def truncate(model):
    path = model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def drop_a_weight(model):
    weights = load_file(model / "model.safetensors")
    save_file({key: value for key, value in weights.items() if "1.mlp.up" not in key}, model / "model.safetensors")


def bring_code(model):
    (model / "code.py").write_text(f"open({str(model.parent / 'ran')!r}, 'w')")
    change_config(model, model_type="own", auto_map={"AutoConfig": "code.Config"})


FAULTS = {
    "already exists": lambda model: (model.parent / "out").mkdir(),
    "no such folder": lambda model: model.rename(model.parent / "elsewhere"),
    "no config.json": lambda model: (model / "config.json").unlink(),
    "no file named model.safetensors": lambda model: (model / "model.safetensors").unlink(),
    "truncated": truncate,
    "missing, such as model.layers.1.mlp.up_proj.weight": drop_a_weight,
    "already quantized, by gptq": lambda model: change_config(model, quantization_config={"quant_method": "gptq"}),
    "custom code": bring_code,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_and_nothing_is_written(model, cause):
    FAULTS[cause](model)
    before = sorted(model.parent.rglob("*"))
    done = run_python(COMMAND, "quantize", model, model.parent / "out", check=False)
    assert done.returncode == 1
    assert cause in done.stderr.partition("bnb-ops: cannot quantize")[2]
    assert sorted(model.parent.rglob("*")) == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_dense_model_is_never_held(tmp_path):
    save_llama(tmp_path / "model", hidden_size=1024, intermediate_size=4096, num_hidden_layers=12)
    script = """
        import re, sys, threading, time
        from pathlib import Path
        from transformers import AutoTokenizer, BitsAndBytesConfig, LlamaForCausalLM
        import bnb_ops
        bnb_ops.hf.enable()
        from bnb_ops.hf.converter import convert

        def held():  # without mapped files, which the system can drop
            return int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

        def watch():
            while True:
                samples.append(held())
                time.sleep(0.002)

        samples = [held()]
        threading.Thread(target=watch, daemon=True).start()
        before, after = convert(sys.argv[1], Path(sys.argv[2]), BitsAndBytesConfig(load_in_4bit=True), "cpu", False)
        assert max(samples) - samples[0] < after + 8 * 1024 * 4096 * 2 < before / 2, (max(samples) - samples[0], after)
    """
    run_python(script, tmp_path / "model", tmp_path / "out")
