"""What the optimizers compute: against the stored vectors, torch.optim, and the formulas of docs/formats.md."""

import math
from functools import partial

import pytest
import torch

import reference
from bnb_ops import functional as F
from bnb_ops import optim
from support import FLOATS, error, misaligned, same_bits, vectors

STORED = {
    "AdamW8bit": optim.AdamW8bit,
    "AdamW32bit": optim.AdamW32bit,
    "Lion8bit": optim.Lion8bit,
    "AdEMAMix8bit": optim.AdEMAMix8bit,
    "RMSprop8bit": optim.RMSprop8bit,
    "Adagrad8bit": optim.Adagrad8bit,
    "SGD8bit": partial(optim.SGD8bit, momentum=0.9),
}


def run(make, starts, grads):
    params = [torch.nn.Parameter(start.clone()) for start in starts]
    optimizer = make(params)
    for step in grads:
        for parameter, grad in zip(params, step, strict=True):
            parameter.grad = grad.clone()
        optimizer.step()
    return [parameter.detach() for parameter in params], optimizer


def resumed_from_step_3(name, device):
    before = vectors(f"{name}-step3")
    parameter = torch.nn.Parameter(before.pop("param").to(device))
    optimizer = STORED[name]([parameter], lr=1e-3, weight_decay=0.01)
    optimizer.load_state_dict(
        {"state": {0: {"step": 3, **before}}, "param_groups": optimizer.state_dict()["param_groups"]}
    )
    parameter.grad = vectors("optim", device)["grads"][3]
    return parameter, optimizer


@pytest.mark.parametrize("name", STORED)
def test_a_step_from_the_stored_state(capped, name):
    parameter, optimizer = resumed_from_step_3(name, capped)
    start = parameter.detach().clone()
    optimizer.step()
    expected = vectors(f"{name}-step4", capped)
    ours = {"param": parameter.detach(), **optimizer.state[parameter]}
    if name == "AdEMAMix8bit":
        # Theirs has the slow moment's scales one place early, and has lost the fast moment's last.
        expected["absmax1"][1] = expected["absmax1"].flatten()[17:-1].clone()
        for side in (ours, expected):
            side |= {
                "param": side["param"][:4352],
                "absmax1": side["absmax1"][:, :17],
                "state1": side["state1"][:, :4352],
            }
    if rescales := name in ("RMSprop8bit", "Adagrad8bit"):
        # Theirs leaves the decay out of the numerator, so their step is rescaled to have it.
        coupled = parameter.grad + 0.01 * start
        usable = parameter.grad.abs() > coupled.abs() / 2
        rescaled = start + (expected["param"] - start) * coupled / parameter.grad
        assert usable.float().mean() > 0.9
        ours["param"], expected["param"] = ours["param"][usable], rescaled[usable]
    for key, value in expected.items():
        if value.dtype == torch.uint8:
            apart = (ours[key].int() - value.int()).abs()
            assert apart.max() <= 1
            assert apart.sum() <= 1
        elif key == "param" and not rescales:
            torch.testing.assert_close(ours[key], value, rtol=0, atol=3e-8)
        else:
            torch.testing.assert_close(ours[key], value, rtol=0, atol=2e-7 * (value.max() - value.min()).item())


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit", "Lion8bit", "SGD8bit"])
def test_four_steps_from_the_stored_start(capped, name):
    inputs = vectors("optim", capped)
    (result,), _ = run(partial(STORED[name], lr=1e-3, weight_decay=0.01), [inputs["start"]], inputs["grads"][:, None])
    torch.testing.assert_close(result, vectors(f"{name}-step4", capped)["param"], rtol=0, atol=1.2e-7)


def problem(device, dtype=torch.float32, steps=8, shapes=((70, 77), (1,), (0,), (256, 130))):
    starts = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    return starts, [[torch.randn_like(start) + 0.3 * start for start in starts] for _ in range(steps)]


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (optim.Adam, torch.optim.Adam, {"betas": (0.8, 0.95), "eps": 1e-3}),
        (optim.AdamW, torch.optim.AdamW, {"weight_decay": 0.01}),
        (partial(optim.LAMB, adam_w_mode=False, max_unorm=0), torch.optim.Adam, {"weight_decay": 0.5}),
        (optim.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (optim.SGD, torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        (optim.RMSprop, torch.optim.RMSprop, {"alpha": 0.9, "weight_decay": 0.1, "eps": 1e-4}),
        (optim.Adagrad, torch.optim.Adagrad, {"weight_decay": 0.1}),
    ],
)
def test_32_bit_state_tracks_torch(capped, ours, theirs, settings):
    starts, grads = problem(capped)
    results, expected = (run(partial(make, lr=1e-2, **settings), starts, grads)[0] for make in (ours, theirs))
    # AdamW decays after the update rather than before, which differs by lr * weight_decay of each step.
    torch.testing.assert_close(results, expected, rtol=0, atol=1e-5)


def by_formula(name, p, grads, lr, wd, max_unorm=None):
    p, m, slow, v = p.double(), 0, 0, 0
    for t, g in enumerate((g.double() for g in grads), 1):
        if name == "lion":
            p = p * (1 - lr * wd) - lr * (0.9 * m + 0.1 * g).sign()
            m = 0.99 * m + 0.01 * g
        elif name == "lars":
            norm = (0.9 * m + g).norm()
            m = 0.9 * m + g + wd * p
            p = p - lr * m * min(1, max_unorm * p.norm() / norm)
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            top, bottom = m / (1 - 0.9**t), (v / (1 - 0.999**t)).sqrt() + 1e-8
            if name == "ademamix":
                share = min(1, t / 6)
                beta3 = math.exp(1 / ((1 - share) / math.log(0.9) + share / math.log(0.99)))
                slow = beta3 * slow + (1 - beta3) * g
                top = top + 5 * min(1, t / 4) * slow
            direction = top / bottom if name != "lamb-biased" else m / (v.sqrt() + 1e-8)
            clip = min(1, max_unorm * p.norm() / direction.norm()) if max_unorm else 1
            p = (p - lr * clip * direction) * (1 - lr * wd)
    return p


@pytest.mark.parametrize(
    ("name", "make", "max_unorm"),
    [
        ("lion", optim.Lion, None),
        ("ademamix", partial(optim.AdEMAMix, betas=(0.9, 0.999, 0.99), t_alpha=4, t_beta3=6), None),
        ("lamb", partial(optim.LAMB, max_unorm=0.3), 0.3),
        ("lamb-biased", partial(optim.LAMB, bias_correction=False, max_unorm=100), 100),
        ("lars", partial(optim.LARS, momentum=0.9, max_unorm=0.5), 0.5),
    ],
)
@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-4), (8, 0.08)])
def test_the_other_rules_follow_their_formulas(capped, name, make, max_unorm, bits, tolerance):
    starts, grads = problem(capped, shapes=((70, 77), (3,), (900, 130)))
    results, _ = run(partial(make, lr=0.02, weight_decay=0.1, optim_bits=bits), starts, grads)
    for i, (start, result) in enumerate(zip(starts, results, strict=True)):
        expected = by_formula(name, start, [step[i] for step in grads], 0.02, 0.1, max_unorm)
        assert error(result - start, expected - start) < tolerance


FAMILIES = [
    optim.AdamW,
    optim.AdEMAMix,
    optim.Lion,
    partial(optim.SGD, momentum=0.9),
    optim.RMSprop,
    optim.Adagrad,
    optim.LAMB,
]


@pytest.mark.parametrize("make", FAMILIES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_first_8_bit_step_is_the_32_bit_one_and_stores_the_nearest_codes(capped, make, dtype):
    starts, grads = problem(capped, dtype, 1, shapes=((70, 77), (256, 130)))
    grads[0][1] *= 10 ** (-4 * torch.rand(256, 130, device=capped))
    (narrow, quantized), (wide, exact) = (
        run(partial(make, lr=0.02, weight_decay=0, optim_bits=bits), starts, grads) for bits in (8, 32)
    )
    torch.testing.assert_close(narrow, wide)
    for codes, floats in zip(quantized.state.values(), exact.state.values(), strict=True):
        for which in "12" if "state2" in codes else "1":
            planes = codes[f"absmax{which}"].view(-1, codes[f"absmax{which}"].shape[-1])
            for absmax, stored, moment in zip(
                planes, *(side[f"state{which}"].view(len(planes), -1).cpu() for side in (codes, floats)), strict=True
            ):
                nearest, largest = reference.quantize_blockwise(moment, codes[f"qmap{which}"], 256)
                nearest[(nearest == 127) & (moment < 0)] = 126
                assert same_bits(absmax, largest)
                assert torch.equal(stored, nearest)


def test_many_tensors_step_as_each_does_alone(device):
    shapes = [(i * 37 % 9000 + 1,) for i in range(400)]
    starts, grads = problem(device, torch.bfloat16, 2, shapes)
    starts[5] = starts[5].float()
    for step in grads:
        step[5] = step[5].float()
    make = partial(optim.AdamW8bit, lr=0.1)
    together, _ = run(make, starts, grads)
    for i in range(0, 400, 5):
        assert same_bits(together[i], run(make, [starts[i]], [[step[i]] for step in grads])[0][0])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("make", [optim.Adam8bit, optim.AdEMAMix8bit])
def test_8_bit_adam_skips_an_element_with_a_bad_gradient(capped, make, poison):
    starts, grads = problem(capped, steps=3, shapes=((5000,),))
    for step in grads:
        step[0][7] = poison
    (result,), _ = run(make, starts, grads)
    assert result.isfinite().all()
    assert (result == starts[0]).nonzero().flatten().tolist() == [7]


@pytest.mark.parametrize("stochastic", [False, True])
def test_stochastic_rounding_moves_what_rounding_to_nearest_cannot(capped, stochastic):
    ones = torch.ones(65536, device=capped, dtype=torch.bfloat16)

    def train(seed):
        make = partial(optim.AdamW8bit, lr=1e-4, weight_decay=0, stochastic_rounding=stochastic, seed=seed)
        return run(make, [ones], [[ones]] * 200)[0][0]

    result = train(1)
    assert 1 - result.double().mean().item() == pytest.approx(0.02 if stochastic else 0, rel=0.05)
    assert same_bits(result, train(1))
    assert same_bits(result, train(2)) != stochastic


def test_the_functional_updates_match_the_classes(capped):
    device = capped
    starts, grads = problem(device, steps=3, shapes=((5001,),))
    narrow, wide = misaligned(starts[0]), starts[0].clone()
    m, v = torch.zeros(2, 5001, device=device)
    codes, absmax = torch.zeros(2, 5001, dtype=torch.uint8, device=device), torch.zeros(2, 20, device=device)
    maps = [F.create_dynamic_map(signed).to(device) for signed in (True, False)]
    for step, (grad,) in enumerate(grads, 1):
        F.optimizer_update_32bit("adam", grad * 4, wide, m, 0.9, 1e-8, step, 1e-3, v, 0.999, gnorm_scale=0.25)
        F.optimizer_update_8bit_blockwise(
            "adam", grad, narrow, *codes, 0.9, 0.999, 0, 0, 1e-8, step, 1e-3, *maps, *absmax
        )
    assert same_bits(wide, run(optim.Adam, starts, grads)[0][0])
    assert same_bits(narrow, run(optim.Adam8bit, starts, grads)[0][0])

    before = wide.clone()
    F.optimizer_update_32bit("adam", torch.zeros_like(wide), wide, m, 0.9, 1e-8, 4, 1e-3, v, 0.999, skip_zeros=True)
    assert same_bits(wide, before)
