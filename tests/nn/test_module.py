import copy
import pickle

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn


class AttributeModule(nn.Module):
    def __init__(self, **members):
        vars(self).update(members)


def list_parameter_names(model):
    return [name for name, _ in model.named_parameters()]


def make_scalar_linear():
    return nn.Linear(1, 1, bias=False)


def test_parameters_are_found_in_nested_containers():
    model = AttributeModule(
        grid=[[make_scalar_linear()], [(make_scalar_linear(),)]],
        heads={"a": make_scalar_linear()},
        gain=Value(1.0),
        n=3,
    )
    assert list_parameter_names(model) == [
        "grid.0.0.weight",
        "grid.1.0.0.weight",
        "heads.a.weight",
        "gain",
    ]


def test_a_layer_used_twice_is_one_parameter_with_both_gradients():
    layer = make_scalar_linear()
    layer.weight.data = 3.0
    model = nn.Sequential(layer, layer)
    model([1.0]).backward()
    assert list_parameter_names(model) == ["0.weight"] and layer.weight.grad == 6
    assert list(model.state_dict()) == ["0.weight", "1.weight"]


def test_a_reference_to_the_owner_is_not_followed():
    model = AttributeModule(child=AttributeModule(layer=make_scalar_linear()))
    model.child.owner = model
    assert list_parameter_names(model) == ["child.layer.weight"]


def test_buffers_are_saved_and_non_leaves_are_ignored():
    model = AttributeModule(weight=Value(1.0), count=Value(2.0, requires_grad=False))
    model.latest = model.weight * 2
    assert list_parameter_names(model) == ["weight"] and list(model.state_dict()) == [
        "weight",
        "count",
    ]


def test_freezing_is_reversible_and_skips_buffers():
    model = AttributeModule(norm=nn.BatchNorm1d(2), gain=Value(1.0)).requires_grad_(False)
    assert not model.gain.requires_grad and not model.norm.weight.requires_grad
    model.requires_grad_(True)
    assert model.gain.requires_grad and model.norm.weight.requires_grad
    assert not model.norm.running_mean.requires_grad


def test_weights_in_a_set_raise():
    with pytest.raises(TypeError, match="'layers' keeps weights in a set"):
        AttributeModule(layers={make_scalar_linear()}).parameters()


def test_modes_and_zero_grad_reach_every_module():
    model = AttributeModule(parts={"a": [nn.MLP(2, [3, 1], dropout=0.5)]})
    inner = model.parts["a"][0]
    inner([[1.0, 2.0]]).backward()
    assert inner[-1].bias.grad == 1
    model.eval().zero_grad()
    assert not inner[2].training and inner[-1].bias.grad == 0
    assert model.train() is model and inner[2].training


def test_apply_visits_inner_modules_first():
    visited = []
    model = nn.Sequential(nn.Sequential(make_scalar_linear())).apply(visited.append)
    assert visited == [model[0][0], model[0], model]


def test_a_state_is_copied_both_ways_and_keeps_the_models_dtype():
    source, target = nn.Linear(2, 1, dtype=np.float64), nn.Linear(2, 1)
    state = source.state_dict()
    target.load_state_dict(state)
    state["weight"] += 100
    assert target.weight.dtype == np.float32 and abs(source.weight.data).max() < 1
    assert target.weight.data == pytest.approx(source.weight.data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "'bias' is missing"),
        ({"bias": [1.0], "other": 1.0}, "'other' is unexpected"),
        ({"bias": [1.0, 2.0]}, r"'bias' has shape \(2,\), expected \(1,\)"),
        ({"bias": ["a"]}, "'bias' is not a numeric array"),
    ],
)
def test_mismatched_state_raises_and_changes_nothing(change, message):
    model = nn.Linear(1, 1)
    before = model.weight.item()
    with pytest.raises(ValueError, match=message):
        model.load_state_dict({"weight": [[5.0]]} | change)
    assert model.weight.item() == before


def test_two_different_weights_do_not_load_into_a_shared_one():
    with pytest.raises(ValueError, match="one shared weight"):
        nn.Sequential(*[make_scalar_linear()] * 2).load_state_dict(
            {"0.weight": [[1]], "1.weight": [[2]]}
        )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_has_independent_weights(clone):
    model = nn.MLP(2, [3, 1], activation=tg.sin)
    duplicate, before = clone(model), model([1.0, 2.0]).item()
    nn.init.zeros_(model[-1].weight)
    assert duplicate([1.0, 2.0]).item() == before != model([1.0, 2.0]).item()


def test_repr_shows_layers_and_parameter_counts():
    model = AttributeModule(
        body=nn.Sequential(nn.Conv2d(1, 40, 5), tg.tanh), heads=[nn.Linear(2, 1)]
    )
    model.heads[0].bias.requires_grad = False
    assert [" ".join(line.split()) for line in str(model).splitlines()] == [
        "AttributeModule() 1,043 parameters, 1 frozen",
        "(body): Sequential() 1,040 parameters",
        "(0): Conv2d(in_channels=1, out_channels=40, kernel_size=(5, 5), stride=(1, 1), "
        "padding=(0, 0)) 1,040 parameters",
        "(1): Lambda(tanh)",
        "(heads.0): Linear(in_features=2, out_features=1) 3 parameters, 1 frozen",
    ]


def test_an_update_that_would_be_lost_raises():
    with pytest.raises(RuntimeError, match=r"p\.data -="):
        for param in make_scalar_linear().parameters():
            param -= 0.1 * param.grad


def test_sequential_supports_slicing_and_assignment():
    model = nn.MLP(2, [3, 1], activation="tanh", dropout=0.1).eval()
    assert [type(layer) for layer in model] == [nn.Linear, nn.Tanh, nn.Dropout, nn.Linear]
    assert model[2:](model[:2]([1.0, 2.0])).item() == model([1.0, 2.0]).item()
    model[-1] = tg.zeros_like
    assert not model([1.0, 2.0]).numpy().any() and len(model.parameters()) == 2


def test_compiled_submodule_keeps_its_parameter_names():
    eager = nn.Module()
    eager.encoder = nn.MLP(2, [3, 1], dropout=0.5)
    compiled = nn.Module()
    compiled.encoder = tg.jit(eager.encoder)
    assert compiled.named_parameters() == eager.named_parameters() != []
    compiled.eval()
    assert not eager.encoder[2].training
