"""The optimizers as torch.optim optimizers."""

import copy
import inspect
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from bnb_ops import nn, optim
from support import peak_bytes, run_python, same_bits

CLASSES = [
    value for value in vars(optim).values() if isinstance(value, type) and issubclass(value, torch.optim.Optimizer)
]
named = pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)


def build(kind, params, **settings):
    needs = {"lr": 0.01, "momentum": 0.9} if issubclass(kind, optim.SGD | optim.LARS) else {}
    return kind(params, **needs | settings)


def parameter_on(device, shape=(64, 128), dtype=torch.float32):
    start = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return torch.nn.Parameter(start.to(device, dtype))


def train(optimizer, steps):
    params = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for step in steps:
        for parameter in params:
            grad = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(100 + step))
            parameter.grad = grad.to(parameter)
        optimizer.step()
    return params[0].detach().clone()


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


OTHER_VALUES = {
    **{"lr": 0.05, "eps": 0.1, "weight_decay": 0.3, "momentum": 0.5, "dampening": 0.5, "alpha": 0.5, "max_unorm": 0.01},
    **{"t_alpha": 20, "t_beta3": 20, "lr_decay": 0.1, "initial_accumulator_value": 0.1, "optim_bits": 8},
    **{"amsgrad": True, "nesterov": True, "centered": True, "bias_correction": False, "adam_w_mode": False},
}


@named
def test_each_argument_has_an_effect_or_is_refused_by_name(kind):
    def outcome(**settings):
        return train(build(kind, [parameter_on("cpu")], **{"weight_decay": 0.1} | settings), range(5))

    usual, is_8bit = outcome(), "8bit" in kind.__name__
    for name, argument in inspect.signature(kind).parameters.items():
        if name in ("params", "args", "is_paged", "rounding") or (name, is_8bit) in (
            ("optim_bits", True),
            ("min_8bit_size", False),
        ):
            continue
        value = {**OTHER_VALUES, "min_8bit_size": 10**6}.get(name)
        value = tuple(beta / 2 for beta in argument.default) if name == "betas" else value
        try:
            changed, refusal = not same_bits(outcome(**{name: value}), usual), ""
        except ValueError as error:
            changed, refusal = False, str(error)
        assert changed or name in refusal, name
    with pytest.raises(TypeError, match="fused"):
        outcome(fused=True)


@named
def test_resuming_equals_an_unbroken_run(device, kind):
    unbroken, first = (parameter_on(device, (333, 401), torch.bfloat16) for _ in range(2))
    settings = {} if kind is optim.PytorchLARS else {"stochastic_rounding": True}
    optimizer = build(kind, [first], **settings)
    second = torch.nn.Parameter(train(optimizer, range(2)))
    resumed = build(kind, [second])
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert same_bits(train(resumed, range(2, 4)), train(build(kind, [unbroken], **settings), range(4)))
    state = resumed.state[second]["state1"]
    assert state.dtype == (torch.uint8 if "8bit" in kind.__name__ else torch.float32)
    assert getattr(state, "is_paged", False) == ("Paged" in kind.__name__ and device == "cuda")


def test_paged_state_resumes_in_another_process_and_on_the_last_gpu(device, tmp_path):
    kinds = optim.PagedAdamW32bit, optim.PagedAdamW8bit
    optimizers = [kind([parameter_on(device, (512, 512))]) for kind in kinds]
    saved = [
        (train(each, range(3)), through_a_file(each.state_dict()), train(each, range(3, 6))) for each in optimizers
    ]
    torch.save(dict(zip((kind.__name__ for kind in kinds), saved, strict=True)), tmp_path / "saved.pt")
    script = """
        import sys, torch
        from test_optimizer_behaviour import optim, same_bits, train
        device = f"cuda:{torch.cuda.device_count() - 1}" if sys.argv[2] == "cuda" else "cpu"
        for name, (weight, state, unbroken) in torch.load(sys.argv[1], map_location="cpu").items():
            optimizer = getattr(optim, name)([parameter := torch.nn.Parameter(weight.to(device))])
            optimizer.load_state_dict(state)
            assert optimizer.state[parameter]["state1"].is_paged == parameter.is_cuda
            assert same_bits(train(optimizer, range(3, 6)), unbroken)
    """
    run_python(script, tmp_path / "saved.pt", device)


def test_a_run_resumes_under_the_other_library(device):
    import bitsandbytes

    for name in ("AdamW8bit", "AdamW32bit", "Lion8bit"):
        for first, second in ((optim, bitsandbytes.optim), (bitsandbytes.optim, optim)):
            optimizer = getattr(first, name)([parameter_on(device)], lr=0.01)
            resumed = getattr(second, name)([torch.nn.Parameter(train(optimizer, range(3)))])
            resumed.load_state_dict(through_a_file(optimizer.state_dict()))
            apart = (train(resumed, [3]) - train(optimizer, [3])).abs()
            assert apart.quantile(0.999) < 1e-5


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.update(absmax1=torch.ones(4)), "blocks of 2048"),
        (
            lambda state: state.update(absmax2=torch.ones(31)),
            r"absmax2 is torch.float32 \[31\], where torch.float32 \[32\]",
        ),
        (lambda state: state.update(state1=state["state1"][:9]), r"state1 is torch.uint8 \[9, 128\]"),
        (lambda state: state.pop("qmap2"), "no tensor 'qmap2'"),
    ],
)
def test_state_that_does_not_fit_is_refused_before_anything_changes(spoil, message):
    optimizer = optim.AdamW8bit([parameter_on("cpu"), parameter_on("cpu")])
    train(optimizer, range(2))
    twin, saved = copy.deepcopy(optimizer), through_a_file(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 5
    spoil(saved["state"][1]["__bnb_optimizer_quant_state__"])
    with pytest.raises(ValueError, match=f"does not fit parameter 1: .*{message}"):
        optimizer.load_state_dict(saved)
    assert same_bits(train(optimizer, [2]), train(twin, [2]))


def test_a_step_with_state_that_does_not_fit_writes_nothing(device):
    params = [parameter_on(device), parameter_on(device)]
    optimizer = optim.AdamW8bit(params)
    before = train(optimizer, [0])
    optimizer.state[params[1]]["absmax1"] = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="absmax1 has 3 elements, but 32 are needed for parameter 1"):
        optimizer.step()
    assert same_bits(params[0], before)
    assert optimizer.state[params[0]]["step"] == 1


@pytest.mark.parametrize("kind", [optim.AdEMAMix8bit, optim.LAMB32bit])
def test_many_small_parameters_share_flat_state_until_a_program_replaces_some(device, kind):
    def start():
        return [parameter_on(device, (4097 + 13 * i,)) for i in range(20)]

    params, apart = start(), start()
    optimizer, separate = kind(params), kind([{"params": [parameter]} for parameter in apart])
    for steps in ([0, 1], [2], [3]):
        train(optimizer, steps)
        train(separate, steps)
        torch.testing.assert_close(params, apart, rtol=0, atol=1e-6)
        storages = {state["state1"].untyped_storage().data_ptr() for state in optimizer.state.values()}
        assert len(storages) == (2 if steps == [3] else 1)
        if steps == [2]:
            for each, parameter in ((optimizer, params[3]), (separate, apart[3])):
                each.state[parameter]["state1"] = torch.zeros_like(each.state[parameter]["state1"])
        else:
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))


def test_a_step_without_some_gradients_leaves_the_state_packed():
    optimizer = optim.AdamW8bit(params := [parameter_on("cpu") for _ in range(20)])
    train(optimizer, [0])
    params[3].grad = None
    optimizer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        train(optimizer, [1])
    (call,) = (event for event in profile.events() if event.name == "bnb::optimizer_step")
    assert call.concrete_inputs[-1] is True
    assert [optimizer.state[parameter]["step"] for parameter in params[2:5]] == [3, 2, 3]


def test_state_is_decoded_with_the_map_that_was_stored():
    params = [parameter_on("cpu"), parameter_on("cpu")]
    optimizer = optim.Lion8bit(params)
    train(optimizer, [0])
    saved = through_a_file(optimizer.state_dict())
    saved["state"][1]["__bnb_optimizer_quant_state__"]["qmap1"] = torch.linspace(-1, 1, 256)
    optimizer.load_state_dict(saved)
    train(optimizer, [1])
    assert not same_bits(*params)


def test_schedulers_scaler_closures_hooks_late_groups_and_missing_gradients(device):
    def script(kind):
        used, unused, late = (parameter_on(device) for _ in range(3))
        optimizer, calls = kind([used, unused], lr=0.1, weight_decay=0), []
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        scaler = torch.amp.GradScaler(device)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale((used * unused).sum() if step == 4 else used.sin().sum()).backward()
            if step == 2:
                used.grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        optimizer.add_param_group({"params": [late], "lr": 0.01})
        optimizer.zero_grad()

        def closure():
            (loss := (late * used).sum()).backward()
            return loss

        return optimizer.step(closure).item(), len(calls), used, unused, late

    torch.testing.assert_close(script(optim.AdamW), script(torch.optim.AdamW), rtol=1e-4, atol=1e-5)


def test_a_strided_parameter_is_updated_in_place_and_autograd_notices(device):
    storage = parameter_on(device, (128, 128)).detach()
    strided = torch.nn.Parameter(storage[:, ::2].t())
    plain = torch.nn.Parameter(strided.detach().contiguous())
    loss = strided.square().sum()
    assert same_bits(train(optim.AdamW8bit([strided]), range(2)), train(optim.AdamW8bit([plain]), range(2)))
    assert same_bits(storage[:, ::2].t(), plain)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_sparse_gradient_is_named():
    layer = torch.nn.Embedding(9, 4, sparse=True)
    layer(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match=r"gradient of parameter 0, of shape \[9, 4\] is sparse"):
        optim.Adam(layer.parameters()).step()


def test_overrides_belong_to_their_parameter(device):
    stable, plain, linear = nn.StableEmbedding(100, 64), torch.nn.Embedding(100, 64), torch.nn.Linear(100, 64)
    manager = optim.GlobalOptimManager.get_instance()
    manager.override_config(linear.weight, "lr", 0.0)
    before = linear.weight.detach().clone()
    for layer, dtype in (
        (stable, torch.float32),
        (copy.deepcopy(stable), torch.float32),
        (plain, torch.uint8),
        (linear, torch.uint8),
    ):
        optimizer = optim.Adam8bit(layer.to(device).parameters())
        train(optimizer, [0])
        assert optimizer.state[layer.weight]["state1"].dtype == dtype
    assert same_bits(linear.weight, before)
    assert stable(torch.tensor([3], device=device)).mean().abs() < 0.01
    with pytest.raises(ValueError, match="cannot override"):
        manager.override_config(linear.weight, "learning_rate", 1)


def test_a_step_is_one_call_and_allocates_nothing_large(device):
    optimizer = optim.AdamW8bit(
        [parameter_on(device, (512, 512)), parameter_on(device, (3,)), parameter_on(device, dtype=torch.float16)]
    )
    train(optimizer, [0])
    assert peak_bytes(optimizer.step) < 4096
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert [event.name for event in profile.events()].count("bnb::optimizer_step") == 1


def test_compiling_a_step_does_not_recompile(device):
    parameter, twin = parameter_on(device), parameter_on(device)
    optimizer, eager = optim.AdamW8bit([parameter]), optim.AdamW8bit([twin])
    counter = CompileCounter()

    @torch.compile(backend=counter)
    def step():
        parameter.grad = parameter.detach().sin()
        optimizer.step()

    for i in range(6):
        optimizer.param_groups[0]["lr"] = eager.param_groups[0]["lr"] = 0.1 / (i + 1)
        step()
        twin.grad = twin.detach().sin()
        eager.step()
    assert counter.frame_count <= 2
    assert same_bits(parameter, twin)


@pytest.mark.parametrize("kind", [optim.AdamW8bit, optim.PagedAdamW32bit, optim.LAMB8bit])
def test_a_captured_step_advances_and_follows_a_tensor_rate(cuda, kind):
    params, lr = [parameter_on(cuda, (512, 512)) for _ in range(2)], torch.tensor(0.1, device=cuda)
    captured, eager = kind(params[:1], lr=lr), kind(params[1:], lr=0.1)
    train(captured, [0])
    train(eager, [0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for rate in (0.05, 0.02):
        lr.fill_(rate)
        eager.param_groups[0]["lr"] = rate
        graph.replay()
        eager.step()
    assert same_bits(*params)


def test_paged_state_takes_none_of_torchs_gpu_memory(cuda):
    parameter = parameter_on(cuda, (1024, 1024))
    optimizer = optim.PagedAdamW32bit([parameter])
    train(optimizer, [0])
    saved = through_a_file(optimizer.state_dict())
    assert peak_bytes(lambda: optimizer.load_state_dict(saved)) < parameter.nbytes / 10


def test_a_dtensor_steps_as_its_shards(tmp_path):
    script = """
        import sys, torch, torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from bnb_ops import optim

        def work(rank):
            dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
            mesh = init_device_mesh("cpu", (2,))
            torch.manual_seed(0)
            whole, *grads = torch.randn(6, 130, 256)
            sharded = torch.nn.Parameter(distribute_tensor(whole.clone(), mesh, [Shard(0)]))
            alone = torch.nn.Parameter(whole.chunk(2)[rank].clone())
            optimizers = optim.AdamW8bit([sharded]), optim.AdamW8bit([alone])
            for grad in grads:
                sharded.grad, alone.grad = distribute_tensor(grad, mesh, [Shard(0)]), grad.chunk(2)[rank]
                [optimizer.step() for optimizer in optimizers]
            optimizers[0].load_state_dict(optimizers[0].state_dict())
            assert optimizers[0].state[sharded]["state1"].shape == (65, 256)
            assert torch.equal(sharded.to_local(), alone) and not torch.equal(alone, whole.chunk(2)[rank])
            dist.destroy_process_group()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    run_python(script, tmp_path / "store", CUDA_VISIBLE_DEVICES="")


def test_the_operator_passes_opcheck(device):
    parameter = parameter_on(device)
    optimizer = optim.AdamW8bit([parameter])
    train(optimizer, [0])
    state = optimizer.state[parameter]
    lists = [
        [parameter.detach()],
        [parameter.grad],
        *([state[key]] for key in ("step", "state1", "state2", "absmax1", "absmax2")),
    ]
    arguments = (*lists, state["qmap1"], state["qmap2"], "adam", 0.1, [0.9, 0.99], 1e-8, 0.0)
    assert set(torch.library.opcheck(torch.ops.bnb.optimizer_step.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.hub
def test_fine_tuning_a_real_model_ends_where_torch_does():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from support import DATA

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)((DATA / "gettysburg.txt").read_text(), return_tensors="pt").input_ids
    batches = tokens[0, :288].view(9, 1, 32)

    def final_loss(kind):
        model = AutoModelForCausalLM.from_pretrained(name).eval()
        optimizer = kind(model.parameters(), lr=2e-5)
        for batch in [*batches, *batches]:
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model(batches[:, 0], labels=batches[:, 0]).loss.item()

    ours, theirs = final_loss(optim.AdamW8bit), final_loss(torch.optim.AdamW)
    print(f"loss: AdamW8bit {ours:.4f}, torch.optim.AdamW {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)
