import pytest
import torch

from bnb_ops import functional as F
from bnb_ops.nn import Embedding8bit, EmbeddingFP4, EmbeddingNF4
from support import error, peak_bytes, run_python, same_bits

kinds = pytest.mark.parametrize("kind", [Embedding8bit, EmbeddingNF4, EmbeddingFP4])


def decoded(layer):
    if isinstance(layer, Embedding8bit):
        return F.int8_vectorwise_dequant(layer.weight, layer.weight.SCB).to(layer.dtype)
    return F.dequantize_4bit(layer.weight, layer.weight.quant_state)


@kinds
@pytest.mark.parametrize("width", [1, 31, 33, 40, 64, 75, 200])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (7, 40)])
def test_rows_equal_the_whole_weights(capped, kind, width, shape):
    device = capped
    layer = kind(50, width, dtype=torch.bfloat16)
    dense = layer.weight.data.clone()
    indices = torch.randint(50, shape, device=device, dtype=torch.int32 if width == 75 else torch.int64)
    layer.to(device)
    assert error(decoded(layer), dense) < 0.15
    assert same_bits(layer(indices), decoded(layer)[indices.long()])


@kinds
def test_saving_and_loading(device, kind):
    source, target = kind(50, 64).to(device), kind(50, 64, device=device)
    indices = torch.arange(50, device=device)
    with pytest.raises(RuntimeError, match="not quantized yet"):
        target(indices)
    target.load_state_dict(source.state_dict())
    assert same_bits(target(indices), source(indices))


@kinds
def test_only_the_rows_asked_for_are_decoded(device, kind):
    layer, indices = kind(20000, 256).to(device), torch.arange(4, device=device)
    assert peak_bytes(lambda: layer(indices)) < 20_000


@kinds
@pytest.mark.parametrize("index", [-1, 50])
def test_a_bad_index_is_refused(kind, index):
    with pytest.raises((IndexError, RuntimeError), match="index"):
        kind(50, 64).cpu()(torch.tensor([index]))


@pytest.mark.parametrize("kind", ["Embedding8bit", "EmbeddingNF4"])
def test_a_gpu_reports_a_bad_index(cuda, kind):
    script = f"import torch, bnb_ops; bnb_ops.nn.{kind}(50, 64).cuda()(torch.tensor([50]).cuda()).cpu()"
    assert "an index is outside the embedding" in run_python(script, check=False).stderr
