"""Parameter groups. The reference is one optimiser per group; benchmarks/parity has PyTorch."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ml as tg
from tests.training.common import make_blobs, make_network, parametrize_jit
from tinygrad_ml import Value, nn, optim
from tinygrad_ml.engine.tracing.errors import CompileError

GROUP_OPTIONS = {
    optim.SGD: {"momentum": 0.9, "nesterov": True},
    optim.Adam: {"betas": (0.5, 0.9)},
    optim.AdamW: {"eps": 0.1},
    optim.RMSprop: {"alpha": 0.5, "momentum": 0.5, "centered": True},
    optim.Adagrad: {"lr_decay": 0.5, "initial_accumulator_value": 2.0},
    optim.Adadelta: {"rho": 0.5},
    optim.Muon: {"ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"},
}
each_class = pytest.mark.parametrize("cls", GROUP_OPTIONS)


def make_parameters(dtype=np.float64):
    rng = np.random.default_rng(0)
    return [Value(rng.normal(size=shape), dtype=dtype) for shape in [(2, 3), (3, 1), (2, 2)]]


def take_step(*optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
        sum(tg.sin(param).sum() for param in optimizer.params).backward()
        optimizer.step()


def flatten(params):
    return np.concatenate([param.numpy() for param in params], None)


@each_class
@parametrize_jit
def test_groups_equal_separate_optimizers(cls, jit):
    actual, expected = make_parameters(), make_parameters()
    options = GROUP_OPTIONS[cls] | {"lr": 0.3, "weight_decay": 0.2}
    optimizer = cls([{"params": iter(actual[:1]), **options}, {"params": []}], lr=0.1)
    separate = [cls(expected[:1], **options)]
    step = tg.jit(lambda: take_step(optimizer)) if jit else lambda: take_step(optimizer)
    for index in range(5):
        if index == 2:
            optimizer.add_param_group({"params": actual[1:]})
            separate.append(cls(expected[1:], lr=0.1))
        step()
        take_step(*separate)
    assert_allclose(flatten(actual), flatten(expected), 1e-10)


@each_class
def test_copies_and_loaded_state_resume_exactly(cls):
    def build(lr, **options):
        first, *rest = make_parameters()
        return cls([{"params": first, "name": "a"}, {"params": rest, "lr": lr, **options}])

    source, loaded = build(0.2), build(0.7, weight_decay=0.5)
    source.param_groups[1]["weight_decay"] = 0.25
    take_step(source)
    loaded.load_state_dict(source.state_dict())
    for param, source_param in zip(loaded.params, source.params, strict=True):
        param.data = source_param.data
    copies = [loaded, copy.deepcopy(source), pickle.loads(pickle.dumps(source))]
    take_step(source, *copies)
    for optimizer in copies:
        assert_array_equal(flatten(optimizer.params), flatten(source.params))


def test_state_of_another_partition_raises():
    a, b, c = make_parameters()
    state = optim.SGD([{"params": [a, b]}, {"params": [c]}]).state_dict()
    with pytest.raises(ValueError, match="param_groups.1.params"):
        optim.SGD([{"params": [a]}, {"params": [b, c]}]).load_state_dict(state)


@pytest.mark.parametrize(
    ("cls", "key"),
    [
        (optim.SGD, "lr"),
        (optim.SGD, "momentum"),
        (optim.AdamW, "weight_decay"),
        (optim.Adam, "betas"),
    ],
)
def test_assigned_option_is_not_compiled_for_each_value(cls, key, capsys):
    compiled, eager = (cls(make_parameters(np.float32), lr=0.1) for _ in range(2))

    @tg.jit
    def step():
        print("traced")
        take_step(compiled)

    for value in [0.5, 0.0, *np.linspace(0.1, 0.9, 10)]:
        for group in compiled.param_groups + eager.param_groups:
            group[key] = (value, 0.999) if key == "betas" else value
        step()
        take_step(eager)
    assert capsys.readouterr().out == "traced\n"
    assert compiled.params[0].dtype == np.float32
    assert_allclose(flatten(compiled.params), flatten(eager.params), atol=1e-5)


def test_rates_can_be_assigned_inside_a_compiled_function():
    a, b = Value(0.0), Value(0.0)
    optimizer = optim.SGD([{"params": a}, {"params": b, "lr_scale": 10}])
    a.grad = b.grad = -1.0

    @tg.jit
    def step(value, key="lr"):
        for group in optimizer.param_groups:
            group[key] = value * group.get("lr_scale", 1)
        optimizer.step()

    step(1.0)
    step(2.0)
    assert (a.data, b.data) == (3, 30)
    with pytest.raises(CompileError, match=r"Assign group\['momentum'\] outside"):
        step(0.01, "momentum")


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.0), (0.0, 0.5)])
def test_adam_follows_its_definition_when_betas_change(betas):
    rng, w = np.random.default_rng(0), Value(0.0)
    optimizer = optim.Adam([w], lr=1.0, betas=betas, eps=0)
    expected = mean = square_mean = 0.0
    for count in range(1, 120):
        if count > 10 and count % 3 == 0:
            optimizer.betas = betas = rng.uniform(0.8, 0.95), betas[1] if count < 20 else 0.99
        w.grad = grad = rng.normal()
        optimizer.step()
        mean += (1 - betas[0]) * (grad - mean)
        square_mean += (1 - betas[1]) * (grad**2 - square_mean)
        expected -= mean / (1 - betas[0] ** count) / (square_mean / (1 - betas[1] ** count)) ** 0.5
    assert w.data == pytest.approx(expected, rel=1e-10)


@parametrize_jit
def test_attribute_is_the_shared_option_or_raises(jit):
    optimizer = optim.SGD([{"params": param} for param in make_parameters()], lr=0.5)
    get_lr = tg.jit(lambda: optimizer.lr) if jit else lambda: optimizer.lr
    assert get_lr() == 0.5
    optimizer.param_groups[2]["lr"] = 0.25
    with pytest.raises(ValueError, match="differ in lr"):
        get_lr()
    assert repr(optimizer).count("lr=0.5") == 2
    optimizer.lr = 2
    assert [group["lr"] for group in optimizer.param_groups] == [2, 2, 2] == [get_lr()] * 3


class Momentum(optim.Optimizer):
    def __init__(self, params, lr=0.1, beta=0.5, is_verbose=False):
        super().__init__(params, lr, beta=beta)
        self.velocities = dict(zip(self.params, self.zeros(), strict=True))

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                velocity = self.velocities[param]
                velocity.data = group["beta"] * velocity.data + param.grad
                param.data -= group["lr"] * velocity.data


@parametrize_jit
def test_subclass_has_options_of_its_own(jit):
    actual, expected = make_parameters(), make_parameters()
    optimizer = Momentum([{"params": actual[:1]}, {"params": actual[1:], "beta": 0.9}])
    separate = optim.SGD(expected[:1], 0.1, 0.5), optim.SGD(expected[1:], 0.1, 0.9)
    step = tg.jit(take_step) if jit else take_step
    for _ in range(3):
        step(optimizer)
        take_step(*separate)
    assert_allclose(flatten(actual), flatten(expected))
    with pytest.raises(NotImplementedError, match="'velocities'"):
        optimizer.add_param_group({"params": [Value(1.0)]})
    with pytest.raises(ValueError, match="one is_verbose for all"):
        optimizer.param_groups[0]["is_verbose"] = True


def test_schedule_uses_an_overridden_lr_property():
    class Wrapper(optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner
            super().__init__(inner.params, 1.0)

        lr = property(lambda self: self.inner.lr, lambda self, lr: setattr(self.inner, "lr", lr))

    inner = optim.SGD(make_parameters())
    optim.ExponentialLR(Wrapper(inner), 0.5).step()
    assert inner.lr == 0.5


def test_diagnose_scales_the_rate_of_each_group():
    model = make_network()
    groups = [{"params": model[0].parameters(), "lr": 300.0}, {"params": model[2].parameters()}]
    optimizer = optim.SGD(groups, lr=100.0)
    report = tg.diagnose(model, *make_blobs(), loss=nn.cross_entropy, optimizer=optimizer)
    assert "learning_rate_too_high" in [finding.code for finding in report.findings]
    assert [group["lr"] for group in optimizer.param_groups] == [300, 100]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda o, w: optim.SGD({"params": [w]}), r"write \[group\]"),
        (lambda o, w: optim.SGD([{"params": [w]}, w]), "must be a dict"),
        (lambda o, w: optim.Muon([w]), r"has shape \(1,\)"),
        (lambda o, w: o.add_param_group({"lr": 0.1}), "the key 'params'"),
        (lambda o, w: o.add_param_group({"params": [w, *o.params]}), "of an earlier group"),
        (lambda o, w: o.add_param_group({"params": nn.ReLU()}), r"pass .parameters\(\)"),
        (lambda o, w: o.add_param_group({"params": w, "lr": -1}), "lr must be at least 0"),
        (lambda o, w: o.add_param_group({"params": w, "amsgrad": True}), "no option 'amsgrad'"),
        (lambda o, w: o.add_param_group({"params": w, "weight_deacy": 0}), "no option"),
        (lambda o, w: o.param_groups[0].update(momentum=0.9), "no option 'momentum'"),
        (lambda o, w: o.param_groups[0].update(betas=0.9), "must be a pair"),
        (lambda o, w: o.param_groups[0].update(params=[w]), "add_param_group"),
        (lambda o, w: o.param_groups[0].pop("lr"), "cannot be deleted"),
        (lambda o, w: o.param_groups[0]["params"].append(w), "add_param_group"),
        (lambda o, w: o.param_groups.append({"params": [w]}), "add_param_group"),
    ],
)
def test_invalid_group_raises_and_changes_nothing(invalid_call, message):
    optimizer = optim.Adam(make_parameters())
    expected = optimizer.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call(optimizer, Value([1.0]))
    np.testing.assert_equal(optimizer.state_dict(), expected)
    assert len(optimizer.params) == 3
