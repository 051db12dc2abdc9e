"""torch.func, forward-mode gradients and torch.export, against a dense layer with the decoded weight."""

import pytest
import torch
from torch import func

import bnb_ops
from support import error, run_python, same_bits


@pytest.fixture(params=["4bit", "int8"])
def layers(request, device):
    dense = torch.nn.Linear(128, 24, device=device)
    if request.param == "4bit":
        layer = bnb_ops.nn.LinearNF4(128, 24).to(device)
        dense.weight.data = bnb_ops.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    else:
        layer = bnb_ops.nn.Linear8bitLt(128, 24, has_fp16_weights=False).to(device)
        dense.weight.data = bnb_ops.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    dense.bias = layer.bias
    # int8 rounds its input, and these losses are not linear in the output.
    return layer, dense, 1e-5 if request.param == "4bit" else 2e-2


def loss(f):
    return lambda x: f(x).square().sum()


def with_bias(f, x):
    return lambda bias: func.functional_call(f, {"bias": bias}, x)


TRANSFORMS = {
    "grad": lambda f, x: func.grad(loss(f))(x),
    "vmap": lambda f, x: func.vmap(f, in_dims=1)(x.t()),
    "vmap of the bias": lambda f, x: func.vmap(with_bias(f, x))(x[:, :24]),
    "gradients for each sample": lambda f, x: func.vmap(func.grad(loss(f)))(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.flip(0),))[1],
    "jvp of the bias": lambda f, x: func.jvp(with_bias(f, x), (x[0, :24],), (x[1, :24],))[1],
    "jacrev": lambda f, x: func.jacrev(f)(x[0]),
    "hessian": lambda f, x: func.hessian(loss(f))(x[0]),
    "grad of grad": lambda f, x: func.grad(loss(func.grad(loss(f))))(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_func(layers, device, name):
    layer, dense, tolerance = layers
    x = torch.randn(3, 128, device=device)
    result, expected = TRANSFORMS[name](layer, x), TRANSFORMS[name](dense, x)
    assert result.shape == expected.shape
    assert error(result, expected) < tolerance


def test_an_int8_layers_trained_weight_has_a_tangent(device):
    layer = bnb_ops.nn.Linear8bitLt(128, 24).to(device)
    x, (weight, tangent) = torch.randn(3, 128, device=device), torch.randn(2, 24, 128, device=device)
    result = func.jvp(lambda w: func.functional_call(layer, {"weight": w}, x), (weight,), (tangent,))[1]
    assert error(result, x @ tangent.t()) < 1e-5


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_takes_any_rows_after_saving(layers, device, tmp_path, strict):
    layer = layers[0]
    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(layer, (torch.randn(3, 128, device=device),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    x = torch.randn(40, 128, device=device)
    assert same_bits(torch.export.load(tmp_path / "layer.pt2").module()(x), layer(x))


def test_an_aotinductor_package_runs(layers, device, tmp_path):
    model = bnb_ops.utils.unwrap_weights(torch.nn.Sequential(layers[0], torch.nn.ReLU()))
    x = torch.randn(5, 128, device=device)
    program = torch.export.export(model, (x[:3],), dynamic_shapes=[{0: torch.export.Dim("rows", min=2)}])
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert same_bits(torch._inductor.aoti_load_package(package)(x), model(x))


def test_cuda_graphs_need_not_copy_the_scales(layers, device):
    def backend(graph, _):
        inputs = graph.graph.find_nodes(op="placeholder")
        copied.extend(node for node in inputs if not node.meta["tensor_dict"].get("_dynamo_static_input_type"))
        return graph

    copied = []
    torch.compiler.reset()
    torch.compile(layers[0].to(device), backend=backend, dynamic=False)(torch.randn(3, 128, device=device))
    assert len(copied) == 1


@pytest.mark.parametrize(
    "first", ["torch.func.grad(total)(weight)", "with FakeTensorMode(allow_non_fake_inputs=True): total(weight)"]
)
def test_a_first_use_under_a_transform_leaves_nothing_behind(device, first):
    script = f"""
        import pickle, torch
        from torch._subclasses import FakeTensorMode
        from bnb_ops import functional as F
        weight = torch.randn(64, 64, device="{device}")
        def total(x):
            return (x * F.dequantize_4bit(*F.quantize_nf4(weight, compress_statistics=True))).sum()
        {first}
        state = pickle.loads(pickle.dumps(F.quantize_nf4(weight, compress_statistics=True)[1]))
        assert state.code[-1] == state.state2.code[-1] == 1
    """
    run_python(script)
