from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.engine.transforms.loop_reference import assert_trees_close
from tinygrad_ml import nn, optim

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
eager_and_compiled = pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "jit"])


def make_model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


class Nested(nn.Module):
    """Keeps its weights in each kind of container."""

    def __init__(self):
        captured = nn.Linear(3, 3)
        self.layers = ({"first": nn.Linear(3, 3)}, [nn.Linear(3, 3)])
        self.namespace = SimpleNamespace(scale=nn.Parameter(tg.rand(3)))
        self.closure = lambda x: captured(self.layers[0]["first"](x))
        self.method = self.layers[1][0].forward
        self.scale = partial(tg.multiply, self.namespace.scale)
        self.compiled = tg.jit(nn.Linear(3, 3))

    def forward(self, x, offset=0.0):
        return self.compiled(self.scale(self.method(self.closure(x)))) + offset


@eager_and_compiled
def test_every_weight_is_replaced_and_the_module_is_unchanged(wrap):
    model, other = Nested(), Nested()
    before = model.state_dict()
    result = wrap(lambda state: tg.functional_call(model, state, X, offset=1.0))(other.state_dict())
    assert_trees_close(result, other(X, 1.0), 1e-5)
    assert_trees_close(model.state_dict(), before, 0)


@eager_and_compiled
def test_grad_over_the_state_matches_backward(wrap):
    model = nn.MLP(3, [4, 1], activation="tanh")
    model(X).sum().backward()
    gradient = wrap(tg.grad(lambda state: tg.functional_call(model, state, X).sum()))
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_trees_close(gradient(model.state_dict()), expected, 1e-5)


def test_a_compiled_call_follows_the_module_and_its_remaining_weights():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    call = tg.jit(lambda weight: tg.functional_call(model, {"0.weight": weight}, X))
    identity = np.eye(3, dtype=np.float32)
    assert (call(identity).numpy() == 0).any()
    model.eval()
    model[0].bias.data = 7.0
    assert_trees_close(call(identity), X + 7, 1e-6)


@eager_and_compiled
def test_a_stacked_ensemble_trains_like_its_members(wrap):
    models = [make_model() for _ in range(3)]
    state, template = tg.stack_module_state(models), make_model()
    optimizer = optim.SGD([x for x in state.values() if x.requires_grad], lr=0.1)

    @wrap
    def step(x):
        optimizer.zero_grad()
        losses = tg.vmap(lambda state: (tg.functional_call(template, state, x) ** 2).mean())(state)
        losses.sum().backward()
        optimizer.step()

    for x in (X, 2 * X):
        step(x)
        for model in models:
            model.zero_grad()
            (model(x) ** 2).mean().backward()
            optim.SGD(model.parameters(), lr=0.1).step()
    assert_trees_close(state, tg.stack_module_state(models), 1e-5)
    assert template[1].num_batches_tracked.item() == 0


def test_a_submodule_in_eval_mode_stays_so_during_fit():
    class Wrapper(nn.Module):
        def __init__(self):
            self.inner = make_model()

        def forward(self, x):
            return tg.functional_call(self.inner, {}, x)

    for is_frozen in (False, True):
        model = Wrapper()
        if is_frozen:
            model.inner[1].eval()
        tg.fit(model, X, X[:, :1], loss=nn.mse_loss, epochs=2, progress=False)
        assert (model.inner[1].num_batches_tracked.item() == 0) == is_frozen


def test_a_shared_weight_takes_one_entry():
    layer = nn.Linear(3, 3, bias=False)
    model, identity = nn.Sequential(layer, layer), np.eye(3, dtype=np.float32)
    assert_trees_close(tg.functional_call(model, {"1.weight": 2 * identity}, X), 4 * X)
    assert_trees_close(tg.functional_call(model, model.state_dict(), X), model(X))
    assert list(tg.stack_module_state([model, model])) == ["0.weight"]
    with pytest.raises(ValueError, match="one shared weight"):
        tg.grad(lambda state: tg.functional_call(model, state, X).sum())(model.state_dict())


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        ({"weights": X}, ValueError, r"keys of this Linear are \['weight', 'bias'\]"),
        ({"bias": X}, ValueError, r"has shape \(6, 3\), expected \(2,\)"),
        ([X], TypeError, "must be a dict"),
    ],
)
def test_an_invalid_state_raises(state, error, message):
    with pytest.raises(error, match=message):
        tg.functional_call(nn.Linear(3, 2), state, X)


@pytest.mark.parametrize(
    ("modules", "error", "message"),
    [
        ([], ValueError, "empty"),
        ([nn.Linear(3, 2), nn.Linear(3, 1)], ValueError, r"'weight' is float32\[1, 3\]"),
        ([nn.Linear(3, 2), nn.Linear(3, 2, bias=False)], ValueError, "'bias' is missing"),
        ([nn.Linear(3, 2), nn.ReLU()], ValueError, "is a ReLU"),
        ([X], TypeError, r"modules\[0\] must be an nn.Module"),
    ],
)
def test_modules_that_differ_cannot_be_stacked(modules, error, message):
    with pytest.raises(error, match=message):
        tg.stack_module_state(modules)
