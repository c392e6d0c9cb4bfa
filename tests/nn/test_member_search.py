"""Weights are found in any container or object, or the search raises."""

import argparse
import collections
import dataclasses
import functools
import itertools
import logging
import random
import types
import weakref

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.nn.test_module import AttributeModule, list_parameter_names
from tinygrad_ml import Value, nn, optim

Pair = collections.namedtuple("Pair", "size content")


@dataclasses.dataclass(slots=True)
class SlotsModule(nn.Module):
    content: object


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenRecord:
    content: object

    def get_content(self):
        return self.content


class AttributeList(list):
    def __init__(self, content):
        self.content = content


def make_object_array(content):
    array = np.empty((1, 2), object)
    array[0, 1] = content
    return array


def make_cycle(content):
    node = types.SimpleNamespace(content=content)
    node.next = collections.deque([node])
    return node


WRAPPERS = {
    "slots module": SlotsModule,
    "frozen dataclass": FrozenRecord,
    "frozendict": lambda content: frozendict(key=content),
    "mapping proxy": lambda content: types.MappingProxyType({"key": content}),
    "UserDict": lambda content: collections.UserDict(key=content),
    "ChainMap": lambda content: collections.ChainMap({}, {"key": content}),
    "object key": lambda content: {object(): content},
    "deque": lambda content: collections.deque([1, content]),
    "long list": lambda content: [*range(40), content],
    "namedtuple": lambda content: Pair(1, content),
    "SimpleNamespace": lambda content: types.SimpleNamespace(content=content),
    "Namespace": lambda content: argparse.Namespace(content=content),
    "list subclass": AttributeList,
    "object array": make_object_array,
    "partial": lambda content: functools.partial(print, end=content),
    "closure": lambda content: lambda: content,
    "compiled closure": lambda content: tg.jit(lambda: content),
    "default argument": lambda content: lambda x=content: x,
    "bound method": lambda content: FrozenRecord(content).get_content,
    "class attribute": lambda content: type(
        "Shared", (nn.Module,), {"inner": AttributeModule(x=content)}
    )(),
    "cycle": make_cycle,
}


def assert_layer_is_found(wrappers, path):
    def build_model():
        layer = content = nn.BatchNorm1d(2)
        for wrapper in wrappers:
            content = WRAPPERS[wrapper](content)
        return AttributeModule(content=content), layer

    (source, source_layer), (target, target_layer) = build_model(), build_model()
    assert [*map(id, source.parameters())] == [id(source_layer.weight), id(source_layer.bias)]
    source_layer.weight.data, source_layer.running_mean.data = 3.0, 4.0
    tg.save(path, source)
    tg.load(path, target.eval())
    assert not target_layer.training
    assert target_layer.weight.tolist() == [3, 3] and target_layer.running_mean.tolist() == [4, 4]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_layer_is_found_in_each_container(wrapper, tmp_path):
    assert_layer_is_found([wrapper], tmp_path / "model")


def test_layer_is_found_in_randomly_nested_containers(tmp_path):
    generator = random.Random(0)
    for _ in range(150):
        assert_layer_is_found(generator.choices(list(WRAPPERS), k=4), tmp_path / "model")


@pytest.mark.parametrize("jit", [False, True])
def test_fit_trains_layers_in_a_deque(jit):
    class Stack(nn.Module):
        def __init__(self, container):
            self.layers = container([nn.Linear(2, 3), nn.Linear(3, 2)])

        def forward(self, x):
            return self.layers[1](self.layers[0](x))

    def train_model(container):
        tg.seed(0)
        return tg.fit(Stack(container), np.eye(2), loss=nn.mse_loss, epochs=3, jit=jit)

    assert train_model(collections.deque) == train_model(list)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: frozenset([(1, layer)]),
        lambda layer: {layer: 1},
        lambda layer: {"key": layer}.values(),
        lambda layer: itertools.cycle([layer]),
        lambda layer: (each for each in [layer]),
    ],
)
def test_unnamed_weight_raises_unless_it_is_also_named(wrap):
    layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="no stable name"):
        AttributeModule(hidden=wrap(layer)).state_dict()
    assert list_parameter_names(AttributeModule(hidden=wrap(layer), layer=layer)) == [
        "layer.weight",
        "layer.bias",
    ]


@pytest.mark.parametrize("keys", [(1, "1"), (None, "None")])
def test_colliding_keys_raise(keys):
    model = AttributeModule(heads={key: nn.Linear(1, 1) for key in keys})
    assert len(model.parameters()) == 4
    with pytest.raises(ValueError, match="both named 'heads"):
        model.state_dict()


def test_references_to_listed_weights_add_no_names():
    layer = nn.Linear(1, 1)
    model = AttributeModule(call=lambda x: layer(x), method=layer.forward, layer=layer)
    model.optimizer, model.logger = optim.Adam(model.parameters()), logging.getLogger()
    model.batches = iter([Value(1.0, requires_grad=False)])
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]


def test_closure_over_the_owner_does_not_add_its_weights():
    model = AttributeModule(body=nn.Linear(1, 1))
    model.head = nn.Sequential(nn.Linear(1, 1), lambda x: model.body(x))
    assert list_parameter_names(model.head) == ["0.weight", "0.bias"]


def test_trainer_with_another_model_raises_unless_weakly_referenced():
    class Trainer:
        def __init__(self):
            self.generator, self.critic = nn.Linear(1, 1), nn.Linear(1, 1)

    trainer = Trainer()
    trainer.generator.trainer = trainer
    with pytest.raises(TypeError, match="whether the weight 'trainer.critic.weight' belongs"):
        trainer.generator.parameters()
    trainer.generator.trainer = weakref.ref(trainer)
    assert list_parameter_names(trainer.generator) == ["weight", "bias"]


def test_long_chain_of_objects_needs_no_recursion():
    content = Value(1.0)
    for _ in range(3000):
        content = FrozenRecord(content)
    assert len(AttributeModule(chain=content).parameters()) == 1
