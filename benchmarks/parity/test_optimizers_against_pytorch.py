"""Compares optimisers, parameter groups and schedules with PyTorch's, over random arguments."""

import inspect
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tinygrad_ml as tg
from tinygrad_ml import optim

STEP_COUNT = 14
SEEDS = range(12)
COMPILED_SEED_COUNT = 4  # the first seeds also run compiled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def choose(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_options(name, rng):
    def draw_decay():
        return choose(rng, 0.0, rng.uniform(0.3, 0.99), rng.uniform(0.3, 0.99))

    options = {"lr": rng.uniform(0.01, 0.2), "weight_decay": choose(rng, 0.0, rng.uniform(0, 0.3))}
    if name != "SGD":
        options["eps"] = 10 ** rng.uniform(-8, -2)
    match name:
        case "SGD":
            options["momentum"] = draw_decay()
            options["nesterov"] = bool(options["momentum"]) and choose(rng, False, True)
        case "Adam" | "AdamW":
            options["betas"] = draw_decay(), choose(rng, 0.999, rng.uniform(0.5, 0.99))
        case "RMSprop":
            options |= {"alpha": rng.uniform(0.5, 0.99), "momentum": draw_decay()}
            options["centered"] = choose(rng, False, True)
        case "Adagrad":
            options["lr_decay"] = draw_decay()
        case "Adadelta":
            options["rho"] = choose(rng, 1.0, draw_decay(), draw_decay())
        case "Muon":
            adjustments = None, "original", "match_rms_adamw", "spectral_unclamped"
            options |= {"momentum": draw_decay(), "nesterov": choose(rng, False, True)}
            options |= {"adjust_lr_fn": choose(rng, *adjustments), "ns_steps": choose(rng, 0, 2, 5)}
            options["ns_coefficients"] = choose(rng, (3.4445, -4.775, 2.0315), (1.5, -0.5, 0.0))
    return options


class Pair:
    """The same optimiser in both libraries, with one to three groups, of which some are empty."""

    def __init__(self, name, rng):
        self.name, self.rng, self.params, self.references = name, rng, [], []
        defaults = draw_options(name, rng)
        if name == "Adagrad":
            defaults["initial_accumulator_value"] = choose(rng, 0.0, 0.5)
        sizes = rng.permutation([2, *rng.integers(3, size=rng.integers(3))])
        groups, reference_groups = zip(*map(self.make_groups, sizes), strict=True)
        self.optimizer = getattr(optim, name)(groups, **defaults)
        self.reference = getattr(torch.optim, name)(reference_groups, **defaults)

    def make_groups(self, size):
        shapes = [(1, 1), (2, 5), (4, 3)] + ([] if self.name == "Muon" else [(), (3,)])
        arrays = [self.rng.normal(size=choose(self.rng, *shapes)) for _ in range(size)]
        params = [tg.Value(array) for array in arrays]
        references = [torch.tensor(array, requires_grad=True) for array in arrays]
        self.params += params
        self.references += references
        options = choose(self.rng, {}, {"lr": 0.03}, draw_options(self.name, self.rng))
        return {"params": params, **options}, {"params": references, **options}

    def set_gradients(self, skipped_index=None):
        for index, (param, reference) in enumerate(zip(self.params, self.references, strict=True)):
            param.zero_grad()
            reference.grad = None
            if index != skipped_index:
                param.grad = gradient = self.rng.normal(size=param.shape)
                reference.grad = torch.tensor(gradient)

    def assert_equal(self, tolerance=1e-9):
        for param, reference in zip(self.params, self.references, strict=True):
            assert_allclose(param.numpy(), reference.detach().numpy(), tolerance, tolerance)
        groups = zip(self.optimizer.param_groups, self.reference.param_groups, strict=True)
        for group, reference_group in groups:
            for key in {"lr", "momentum", "betas", "initial_lr"} & group.keys():
                assert_allclose(group[key], reference_group[key], 1e-9, 1e-15, err_msg=key)


@pytest.fixture
def float64_muon(monkeypatch):
    """Make PyTorch's Newton-Schulz iteration run in float64."""
    monkeypatch.setattr(torch, "bfloat16", torch.float64)


def list_cases(names):
    modes = [(seed, False) for seed in SEEDS] + [(s, True) for s in range(COMPILED_SEED_COUNT)]
    cases = [(name, *mode) for name in names for mode in modes]
    return pytest.mark.parametrize(("name", "seed", "is_compiled"), cases)


OPTIMIZER_NAMES = ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Muon"]
SCHEDULE_NAMES = optim.lr_scheduler.__all__


@list_cases(OPTIMIZER_NAMES)
@pytest.mark.usefixtures("float64_muon")
def test_steps_with_changing_groups(name, seed, is_compiled):
    rng = np.random.default_rng([seed, OPTIMIZER_NAMES.index(name)])
    pair = Pair(name, rng)
    step = tg.jit(pair.optimizer.step) if is_compiled else pair.optimizer.step
    for index in range(STEP_COUNT):
        if index == 4:
            group, reference_group = pair.make_groups(rng.integers(3))
            pair.optimizer.add_param_group(group)
            pair.reference.add_param_group(reference_group)
        if index in (7, 8, 10):
            options = draw_options(name, rng)
            options.pop("centered", None)  # PyTorch creates its state in the first step only
            if name == "RMSprop" and not pair.reference.param_groups[0]["momentum"]:
                del options["momentum"]
            for optimizer in (pair.optimizer, pair.reference):
                optimizer.param_groups[0].update(options)
        pair.set_gradients(skipped_index=0 if index < 2 else None)
        step()
        pair.reference.step()
        pair.assert_equal()


def test_muon_is_close_to_the_bfloat16_iteration():
    pair = Pair("Muon", np.random.default_rng(0))
    for _ in range(5):
        pair.set_gradients()
        pair.optimizer.step()
        pair.reference.step()
    pair.assert_equal(tolerance=0.03)


def draw_schedule(name, rng, group_count, has_momentum):
    """Return a function that builds the schedule from a library's module and an optimiser."""

    def draw_per_group(low, high):
        return choose(rng, rng.uniform(low, high), rng.uniform(low, high, group_count).tolist())

    length, gamma = int(rng.integers(1, 7)), rng.uniform(0.3, 1.1)
    match name:
        case "StepLR":
            arguments = length, gamma
        case "ExponentialLR":
            arguments = (gamma,)
        case "MultiStepLR":
            arguments = rng.integers(8, size=rng.integers(5)).tolist(), gamma
        case "ConstantLR":
            arguments = rng.uniform(0.1, 1), length
        case "LinearLR":
            arguments = rng.uniform(0.01, 1), choose(rng, 0.0, 1.0, rng.uniform()), length
        case "CosineAnnealingLR":
            arguments = length, choose(rng, 0.0, 0.005)
        case "LambdaLR":
            functions = [
                lambda step: step / length if step < length else math.cos(step / 20),
                lambda step: [1.0, 0.5, 0.25][step % 3],
                lambda step: 1,
            ]
            arguments = (choose(rng, functions[0], functions[:group_count]),)
        case "OneCycleLR":
            arguments = draw_per_group(0.05, 0.3), None, 3, 5, rng.uniform(0.1, 0.45)
            arguments += choose(rng, "cos", "linear"), has_momentum and rng.uniform() < 0.8
            arguments += draw_per_group(0, 0.8), draw_per_group(0.8, 0.99), rng.uniform(2, 30)
            arguments += rng.uniform(1, 1000), choose(rng, False, True)
        case "ReduceLROnPlateau":
            arguments = choose(rng, "min", "max"), rng.uniform(0, 0.9), int(rng.integers(3))
            arguments += rng.uniform(0, 0.3), choose(rng, "rel", "abs"), int(rng.integers(3))
            arguments += draw_per_group(0, 0.02), choose(rng, 1e-8, 0.01)
        case "SequentialLR":
            names = sorted({*SCHEDULE_NAMES} - {"SequentialLR", "ReduceLROnPlateau", "OneCycleLR"})
            names = rng.choice(names, rng.integers(1, 5)).tolist()
            names[0] = choose(rng, names[0], names[0], "OneCycleLR")
            phases = [draw_schedule(phase, rng, group_count, has_momentum) for phase in names]
            milestones = sorted(rng.integers(10, size=len(phases) - 1).tolist())
            return lambda module, optimizer: module.SequentialLR(
                optimizer, [build(module, optimizer) for build in phases], milestones
            )
    return lambda module, optimizer: getattr(module, name)(optimizer, *arguments)


@list_cases([*SCHEDULE_NAMES, "LinearLR CosineAnnealingLR", "ConstantLR LambdaLR StepLR"])
@pytest.mark.usefixtures("float64_muon")
def test_scheduled_steps(name, seed, is_compiled):
    rng = np.random.default_rng([seed, len(name)])
    pair = Pair(choose(rng, "SGD", "Adam", "AdamW", "Muon", "Adagrad"), rng)
    group_count, has_momentum = len(pair.optimizer.param_groups), pair.name != "Adagrad"
    builders = [draw_schedule(part, rng, group_count, has_momentum) for part in name.split()]
    schedules = [build(optim.lr_scheduler, pair.optimizer) for build in builders]
    references = [build(torch.optim.lr_scheduler, pair.reference) for build in builders]

    def take_step(optimizer, schedules, *metrics):
        optimizer.step()
        for schedule in schedules:
            schedule.step(*metrics)

    def step(*metrics):
        take_step(pair.optimizer, schedules, *metrics)

    step = tg.jit(step) if is_compiled else step
    for _ in range(STEP_COUNT):
        pair.assert_equal()
        pair.set_gradients()
        metrics = [choose(rng, math.nan, *rng.normal(size=9).tolist())] * ("Plateau" in name)
        take_step(pair.reference, references, *metrics)
        if min(references[-1].get_last_lr()) < -1e-15:  # a chain took the rate below eta_min
            with pytest.raises(ValueError, match="lr must be at least 0"):
                step(*metrics)
            return
        step(*metrics)
        assert_allclose(schedules[-1].get_last_lr(), references[-1].get_last_lr(), 1e-9, 1e-15)
        assert schedules[-1].last_epoch == references[-1].last_epoch


@pytest.mark.parametrize("name", OPTIMIZER_NAMES + SCHEDULE_NAMES)
def test_arguments_have_the_same_positions_and_defaults(name):
    module = torch.optim if name in OPTIMIZER_NAMES else torch.optim.lr_scheduler
    expected = inspect.signature(getattr(module, name)).parameters
    for index, parameter in enumerate(inspect.signature(getattr(optim, name)).parameters.values()):
        assert parameter.default == expected[parameter.name].default
        assert parameter.kind is parameter.KEYWORD_ONLY or list(expected)[index] == parameter.name
