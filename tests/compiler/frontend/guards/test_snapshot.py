"""The changes that a snapshot detects, ignores and restores."""

import functools
import gc
import importlib.util
import types
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_ml as tg
from tinygrad_ml import Value, nn
from tinygrad_ml.compiler.frontend.guards import Snapshot

IMPORTS = """
import argparse, array, contextvars, dataclasses, functools, itertools, logging, random
import threading, types, warnings, weakref
from collections import ChainMap, OrderedDict, UserDict, defaultdict, deque, namedtuple
import numpy as np, pandas as pd, tinygrad_ml as tg
from scipy import sparse, stats
from sklearn.preprocessing import StandardScaler
from tinygrad_ml import Value, nn, optim
"""


def run_script(source):
    """Run `source`, in which `;;` separates lines, and return its globals."""
    namespace = {"__name__": "script"}
    exec(IMPORTS + source.replace(";; ", "\n"), namespace)
    return namespace


def make_snapshot(namespace):
    return Snapshot({"f": namespace["f"]})


NETWORK = """
model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5), nn.Linear(3, 2))
optimizer = optim.Adam(model.parameters(), lr=0.1)
def f():
    model.zero_grad()
    nn.cross_entropy(model(np.ones((1, 2))), [0]).backward()
    optimizer.step()
"""
INSTANCE = "class C:;;  k = 1;;  def get(self): return self.k;; c = C();; "
SLOTTED = "class C:;;  __slots__ = ('k', 'other');; c = C();; "

# A script that defines f, a change that f could see, and how the change is reported.
# fmt: off
DETECTED_CHANGES = [
    ("k = 1;; f = lambda: k", "k = 2", "the global `k`"),
    ("k = 1;; f = lambda: k", "k = 1.0", "the global `k`"),
    ("k = 1;; f = lambda: k", "k = True", "the global `k`"),
    ("k = 1;; f = lambda: k", "del k", "the global `k`"),
    ("k = 0.0;; f = lambda: k", "k = -0.0", "the global `k`"),
    ("k = np.float32(1);; f = lambda: k", "k = np.float32(2)", "the global `k`"),
    ("f = lambda: abs(1)", "abs = min", "the global `abs`"),
    ("k = 1;; f = lambda: [k for _ in 'ab']", "k = 2", "the global `k`"),
    ("k = 1;; g = lambda: k;; f = lambda: g()", "k = 2", "the global `k`"),
    ("k = 1;; f = lambda: globals()['k']", "k = 2", "the global `k`"),
    ("f = (lambda k: lambda: k)(1)", "f.__closure__[0].cell_contents = 2", "the variable `k`"),
    ("def f(k=1): pass", "f.__defaults__ = (2,)", "f.__defaults__"),
    ("d = [1];; def f(k=d): pass", "d[0] = 2", "k[0]"),
    ("def f(*, k=1): pass", "f.__kwdefaults__['k'] = 2", "f.__kwdefaults__['k']"),
    ("def f(): pass", "f.__code__ = (lambda: 2).__code__", "f.__code__"),
    ("def f(): return f.k;; f.k = 1", "f.k = 2", "f.k"),
    # Wrappers.
    ("k = 1;; f = tg.grad(lambda x: k * x)", "k = 2", "the global `k`"),
    ("k = 1;; f = tg.no_grad()(lambda: k)", "k = 2", "the global `k`"),
    ("k = 1;; f = functools.cache(lambda: k)", "k = 2", "the global `k`"),
    ("k = 1;; f = np.vectorize(lambda x: k)", "k = 2", "the global `k`"),
    ("k = 1;; f = functools.singledispatch(abs);; f.register(int, lambda x: k)", "k = 2",
     "the global `k`"),
    ("d = [1];; f = functools.partial(lambda a: a, d)", "d[0] = 2", "f.args[0][0]"),
    ("f = functools.partial(lambda a: a, a=1)", "f.keywords['a'] = 2", "f.keywords['a']"),
    ("d = {'k': 1};; f = d.get", "d['k'] = 2", "f['k']"),
    (INSTANCE + "r = weakref.ref(c);; f = lambda: r().k", "C.k = 2", "C.k"),
    (INSTANCE + "r = weakref.proxy(c);; f = lambda: r.k", "C.k = 2", "C.k"),
    # Attributes.
    (INSTANCE + "f = c.get", "C.k = 2", "C.k"),
    (INSTANCE + "f = c.get", "c.k = 2", "f.k"),
    (INSTANCE + "c.k = 5;; f = lambda: c.get()", "del c.k", "c.k"),
    (INSTANCE + "f = lambda: c.get()", "c.get = min", "c.get"),
    (INSTANCE + "f = lambda: c.get()", "C.get = min", "C.get"),
    (INSTANCE + "class D(C): pass;; d = D();; f = d.get", "D.k = 2", "D.k"),
    (INSTANCE + "class D(C):;;  def get(self): return super().get();; f = D().get", "C.k = 2",
     "C.k"),
    (INSTANCE + "C.p = property(C.get);; f = lambda: c.p", "C.k = 2", "C.k"),
    (INSTANCE + "C.m = classmethod(C.get);; f = lambda: C.m()", "C.k = 2", "C.k"),
    (INSTANCE + "C.__call__ = C.get;; f = c", "C.k = 2", "C.k"),
    (INSTANCE + "C.__mul__ = lambda self, x: self.k;; f = lambda: c * 2", "C.k = 2", "C.k"),
    (INSTANCE + "f = lambda: C().get()", "C.k = 2", "C.k"),
    (INSTANCE + "f = lambda: getattr(c, 'late', 0)", "c.late = 2", "c.late"),
    (INSTANCE + "f = lambda: hasattr(c, 'late')", "C.late = 2", "C.late"),
    (INSTANCE + "def f():;;  try: c.late;;  except AttributeError: pass", "c.late = 2", "c.late"),
    (INSTANCE + "c.k1 = 1;; f = lambda n: getattr(c, 'k' + n)", "c.k1 = 2", "c.k1"),
    (INSTANCE + "c.k1 = 1;; f = lambda n: getattr(c, 'k' if n else 'k1')", "c.k1 = 2", "c.k1"),
    (INSTANCE + "f = lambda: sum(vars(c).values())", "c.late = 2", "c.late"),
    (INSTANCE + "c.d = {'z': 1};; C.__getattr__ = lambda s, n: s.d[n];; f = lambda: c.z",
     "c.d['z'] = 2", "c.d['z']"),
    (INSTANCE + "c.z = 1;; import operator;; f = functools.partial(operator.attrgetter('z'), c)",
     "c.z = 2", "f.args[0].z"),
    (SLOTTED + "c.k = 1;; f = lambda: c.k", "c.k = 2", "c.k"),
    (SLOTTED + "f = lambda: getattr(c, 'k', 0)", "c.k = 2", "c.k"),
    ("C = dataclasses.make_dataclass('C', ['k']);; c = C(1);; f = lambda: dataclasses.asdict(c)",
     "c.k = 2", "c.k"),
    ("c = argparse.Namespace(k=1);; f = lambda: c.k", "c.k = 2", "c.k"),
    ("c = types.SimpleNamespace(k=1);; f = lambda: c.k", "c.k = 2", "c.k"),
    ("c = threading.local();; c.k = 1;; f = lambda: c.k", "c.k = 2", "c.k"),
    ("c = types.ModuleType('config');; c.rate = 1;; f = lambda: c.rate", "c.rate = 2", "c.rate"),
    ("c = namedtuple('P', 'a')([1]);; f = lambda: c.a", "c.a[0] = 2", "c[0][0]"),
    ("class P(Value): pass;; p = P(1.0);; p.k = 1;; f = lambda: p.k", "p.k = 2", "p.k"),
    ("class P(Value): k = 1;; p = P(1.0);; f = lambda: p.k", "p.k = 2", "p.k"),
    ("s = StandardScaler().fit([[0], [2]]);; f = lambda: s.transform([[1]])", "s.mean_[0] = 5",
     "s.mean_"),
    ("s = sparse.eye_array(2).tocsr();; f = lambda: s.toarray()", "s.data[0] = 5", "s.data"),
    # Containers.
    ("d = [1, 2];; f = lambda: d", "d.append(3)", "the global `d`"),
    ("d = [*range(99)];; f = lambda: d", "d[50] = 0", "d[50]"),
    ("d = [np.ones(2)];; f = lambda: d", "d[0] = np.ones(2)", "d[0]"),
    ("d = [Value([1, 2])] * 99;; f = lambda: d", "d[9] = Value([1, 2])", "d[9]"),
    ("d = {'a': {'b': (1, [2])}};; f = lambda: d", "d['a']['b'][1][0] = 3", "d['a']['b'][1][0]"),
    ("d = {'a': 1, 'b': 1};; f = lambda: d", "d['a'] = d.pop('a')", "the global `d`"),
    ("d = {'{0}': 1, 2: 1};; f = lambda: d", "d[2] = 5", "d[2]"),
    ("d = OrderedDict(a=1, b=1);; f = lambda: d", "d.move_to_end('a')", "the global `d`"),
    ("d = defaultdict(int);; f = lambda: d", "d['new']", "the global `d`"),
    ("d = UserDict(k=1);; f = lambda: d", "d['k'] = 2", "d.data['k']"),
    ("d = ChainMap({'k': 1});; f = lambda: d", "d['k'] = 2", "d.maps[0]['k']"),
    ("d = {'k': 1};; v = types.MappingProxyType(d);; f = lambda: v", "d['k'] = 2", "v['k']"),
    ("d = {1};; f = lambda: d", "d.add(2)", "the global `d`"),
    ("d = deque([1, 2], 2);; f = lambda: d", "d.append(3)", "d[0]"),
    ("d = [];; d.append(d);; f = lambda: d", "d.append(1)", "the global `d`"),
    ("d = array.array('d', [1]);; f = lambda: d", "d[0] = 2", "the global `d`"),
    # Arrays.
    ("a = np.zeros((2, 3));; f = lambda: a", "a[1, 2] = -0.0", "the global `a`"),
    ("a = np.zeros((2, 3)).T;; f = lambda: a", "a[1, 0] = 1", "the global `a`"),
    ("b = np.zeros(9);; a = b[::2];; f = lambda: a", "b[4] = 1", "the global `a`"),
    ("a = np.array(1.0);; f = lambda: a", "a[()] = 2", "the global `a`"),
    ("a = np.array(['x']);; f = lambda: a", "a[0] = 'y'", "the global `a`"),
    ("a = np.array([1, None]);; f = lambda: a", "a[0] = 2", "the global `a`"),
    ("a = np.ma.array([1], mask=[0]);; f = lambda: a", "a[0] = np.ma.masked", "a.mask"),
    ("a = pd.DataFrame({'k': [1.0]});; f = lambda: a", "a.loc[0, 'k'] = 2", "the global `a`"),
    ("a = pd.Series([1.0]);; f = lambda: a", "a[0] = 2", "the global `a`"),
    ("g = functools.cache(lambda: [1]);; g();; f = lambda: g()", "g()[0] = 2", "g()[0]"),
    ("g = functools.lru_cache(lambda n: [n]);; g(1);; f = lambda: g(1)", "g(1)[0] = 2", "g()[0]"),
    # This package's layers and optimisers.
    ("w = Value(1.0);; f = lambda: w", "w = Value(1.0)", "the global `w`"),
    ("w = Value(1.0);; f = lambda: w", "w.requires_grad = False", "w.requires_grad"),
    (NETWORK, "model[1].eval()", "model.layers[1]._training_flag"),
    (NETWORK, "model[1].p = 0.1", "model.layers[1].p"),
    (NETWORK, "model[2] = nn.Linear(3, 2)", "model.layers[2]"),
    (NETWORK, "model[0].forward = abs", "model.layers[0].forward"),
    (NETWORK, "model.extra = nn.Linear(1, 1)", "model.extra"),
    (NETWORK, "optimizer.betas = (0.5, 0.5)", "optimizer._group_options[0]['betas']"),
]

# Changes that are detected but cannot be undone.
IRREVERSIBLE_CHANGES = [
    (INSTANCE + "class D: k = 2;; f = lambda: c.k", "c.__class__ = D"),
    ("a = np.zeros((2, 3));; f = lambda: a", "a.resize((3, 2))"),
    ("a = np.zeros((2, 3)).T;; f = lambda: a", "a.setflags(write=True); a[0] = 1; a.setflags(0)"),
    ("c = contextvars.ContextVar('c');; f = lambda: c.get(0)", "c.set(2)"),
]

HARMLESS_CHANGES = [
    ("k = 1000.5;; f = lambda: k", "k = float('1000.5')"),
    ("k = float('nan');; f = lambda: k", "k = float('nan')"),
    ("k = np.float32(2);; f = lambda: k", "k = np.float32(2)"),
    ("d = {'k': 'a b'};; f = lambda: d", "d['k'] = ' '.join('ab')"),
    ("d = [n + 0.5 for n in range(99)];; f = lambda: d", "d[:] = [n + 0.5 for n in range(99)]"),
    ("a = np.array([np.nan]);; f = lambda: a", "a[0] = np.nan"),
    ("losses = [];; f = lambda: 1", "losses.append(1)"),
    ("w = Value(1.0);; f = lambda: w.label", "w.label = 'w'; w.data = 2.0; w.grad = 3.0"),
    ("log = logging.getLogger('guards');; f = lambda: log.debug('x')", "f(); log.setLevel(5)"),
    ("def f():;;  with warnings.catch_warnings(record=True): warnings.warn('x')", "f()"),
    ("g = functools.cache(lambda n: n);; f = lambda: g(1)", "f()"),
    ("g = functools.singledispatch(abs);; f = lambda: g(1)", "f()"),
    ("lock = threading.Lock();; def f():;;  with lock: pass", "f()"),
    ("f = lambda: np.random.default_rng(0).normal()", "f()"),
    ("f = lambda rng=None: rng or np.random.default_rng()", "f(1)"),
    ("f = lambda: stats.norm.cdf(1)", "f()"),
    (INSTANCE + "c.steps = 0;; f = c.get", "c.steps += 1; c.late = 1"),
    (INSTANCE + "c.steps = 0;; f = lambda: getattr(c, 'k', 0)", "c.steps += 1"),
    ("C = dataclasses.make_dataclass('C', ['k', 'n']);; c = C(1, 0);; f = lambda: c.k", "c.n = 1"),
    (NETWORK, "f(); optimizer.lr = 0.5; model.load_state_dict(model.state_dict())"),
    (NETWORK + "model.eval().train()", "model.eval(); model.train()"),
    (NETWORK + "model.losses = [1.0]; model.steps = 0", "model.losses += [2.0]; model.steps = 1"),
]

# Functions that change state themselves, how that is reported, and whether it can be undone.
SIDE_EFFECTS = [
    ("n = 0;; def f(): global n; n += 1; return n", "the global `n`", True),
    ("def f(): global n; n = 1", "the global `n`", True),
    ("log = [];; def f(): log.append(1); return len(log)", "the global `log`", True),
    (INSTANCE + "def f(): c.last = 1", "c.last", True),
    (INSTANCE + "def f(): C.last = 1", "C.last", True),
    (INSTANCE + "def f(): C.k += 1; return C.k", "C.k", True),
    ("f = lambda: np.random.rand()", "np.random", True),
    ("from numpy.random import normal;; f = lambda: normal()", "the global `normal`", True),
    ("import numpy.random as npr;; f = lambda: npr.normal()", "np.random", True),
    ("def f(): import random; return random.gauss()", "random", True),
    ("from random import uniform;; f = lambda: uniform(0, 1)", "the global `uniform`", True),
    ("f = lambda: stats.norm.rvs()", "np.random", True),
    ("r = np.random.default_rng(0);; f = lambda: r.normal()", "the global `r`", True),
    ("r = np.random.RandomState(0);; f = lambda: r.normal()", "the global `r`", True),
    ("r = random.Random(0);; f = lambda: r.gauss()", "the global `r`", True),
    ("i = iter([1, 2, 3]);; f = lambda: next(i)", "the global `i`", True),
    ("r = np.random.default_rng(0);; f = lambda: r.spawn(1)[0].normal()", "the global `r`", True),
]
# fmt: on


@pytest.mark.parametrize(("script", "change", "path"), DETECTED_CHANGES)
def test_change_is_detected_named_and_restored(script, change, path):
    namespace = run_script(script)
    snapshot = make_snapshot(namespace)
    assert snapshot.is_valid() and snapshot.list_changes() == []
    exec(change, namespace)
    assert not snapshot.is_valid()
    assert snapshot.list_changes() == [path]
    snapshot.restore()
    assert snapshot.is_valid() and snapshot.list_changes() == []


@pytest.mark.parametrize(("script", "change"), IRREVERSIBLE_CHANGES)
def test_restore_skips_irreversible_changes(script, change):
    namespace = run_script(script)
    snapshot = make_snapshot(namespace)
    exec(change, namespace)
    snapshot.restore()
    assert not snapshot.is_valid() and snapshot.list_changes()


@pytest.mark.parametrize(("script", "change"), HARMLESS_CHANGES)
def test_a_harmless_change_passes(script, change):
    namespace = run_script(script)
    snapshot = make_snapshot(namespace)
    exec(change, namespace)
    assert snapshot.list_changes() == []
    assert snapshot.is_valid()


@pytest.mark.parametrize(("script", "path", "is_undone"), SIDE_EFFECTS)
def test_a_side_effect_is_reported(script, path, is_undone):
    namespace = run_script(script)
    snapshot = make_snapshot(namespace)
    first = namespace["f"]()
    assert snapshot.list_changes() == [path]
    snapshot.restore()
    assert (snapshot.list_changes() == []) == is_undone
    if is_undone:
        assert namespace["f"]() == first


def test_unused_generator_may_advance():
    rng = np.random.default_rng(0)
    snapshot = Snapshot({"f": lambda noisy: rng.normal() + np.random.rand() if noisy else 0})
    rng.normal(), np.random.rand()
    assert snapshot.is_valid()


def test_cached_property_is_guarded_once_filled():
    class Table:
        @functools.cached_property
        def size(self):
            return 3

    table = Table()
    roots = {"f": lambda: table.size}
    first = Snapshot(roots)
    assert table.size == 3
    assert first.list_changes() == [] and not first.is_valid()
    second = Snapshot(roots)
    table.size = 4
    assert second.list_changes() == ["table.size"]


def test_setting_current_mode_is_no_side_effect():
    model = nn.MLP(2, [2, 2], dropout=0.5)
    compiled = tg.jit(lambda x: model.train()(x))
    assert compiled(np.ones((1, 2))).shape == (1, 2) and compiled.kernels()


def test_locate_change_returns_mutating_line():
    log, state = [], types.SimpleNamespace(count=0)

    def append_size():
        size = len(log)
        log.append(size)

    def increment_count():
        before = state.count
        state.count = before + 1

    def draw_number():
        scale = 2
        return scale * np.random.rand()

    for function, text in [
        (append_size, "log.append"),
        (increment_count, "count = b"),
        (draw_number, "rand()"),
    ]:
        snapshot = Snapshot({"f": lambda function=function: function()})
        function()
        line = snapshot.locate_change(snapshot.list_side_effects()[0])
        assert "test_snapshot.py, line" in line and text in line


def test_values_are_found_wherever_they_are_kept():
    namespace = run_script(NETWORK)
    optimizer, unrelated = namespace["optimizer"], Value(1.0)
    namespace["unrelated"] = unrelated
    values = make_snapshot(namespace).values
    assert values >= {*optimizer.params, *optimizer.grad_sum, optimizer._group_options[0]["lr"]}
    assert unrelated not in values


def test_user_package_in_site_packages_is_walked(tmp_path):
    file = tmp_path / "site-packages" / "mine.py"
    file.parent.mkdir()
    file.write_text("RATE = 1\ndef rate():\n    return RATE\n")
    spec = importlib.util.spec_from_file_location("mine", file)
    mine = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(mine)
    snapshot = Snapshot({"f": lambda: mine.rate()})
    mine.RATE = 2
    assert snapshot.list_changes() == ["the global `RATE`"]


def test_snapshot_runs_no_user_code():
    calls = []

    def make_spy_method(name, base):
        def method(self, *args):
            calls.append(name)
            return getattr(base, name)(self, *args)

        return method

    def make_spy_class(base, *names):
        names += ("__getattribute__", "__setattr__", "__eq__", "__repr__")
        members = {name: make_spy_method(name, base) for name in names}
        return type(
            "Spy", (base,), members | {"size": property(make_spy_method("__sizeof__", base))}
        )

    instance = make_spy_class(object)()
    instance.k = 1
    instances = [
        instance,
        make_spy_class(list, "__iter__", "__len__")([1]),
        make_spy_class(dict, "items", "keys")(a=1),
    ]
    calls.clear()
    snapshot = Snapshot({"f": lambda: (instances[0].k, instances[0].size)})
    assert snapshot.is_valid() and calls == []
    instance.k = 2
    assert not snapshot.is_valid() and snapshot.list_changes()
    snapshot.restore()
    assert calls == [] and instance.k == 1


def test_a_long_chain_needs_no_recursion():
    last = chain = [0]
    for _ in range(3000):
        chain = [chain]
    snapshot = Snapshot({"chain": chain})
    assert snapshot.is_valid()
    last[0] = 1
    assert not snapshot.is_valid()
    assert snapshot.list_changes() == ["chain" + "[0]" * 3001]


def test_snapshot_creates_no_reference_cycle():
    model = nn.MLP(2, [2])
    reference = weakref.ref(model)
    gc.disable()
    try:
        snapshot = Snapshot({"model": model})
        assert snapshot.is_valid() and not snapshot.list_changes()
        del model, snapshot
        assert reference() is None
    finally:
        gc.enable()


LEAVES = st.none() | st.booleans() | st.integers(-2, 2) | st.floats(width=16) | st.text(max_size=2)
TREES = st.recursive(
    LEAVES, lambda x: st.lists(x) | st.dictionaries(st.text(max_size=2), x), max_leaves=8
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(TREES, min_size=1, max_size=20), LEAVES, st.randoms(use_true_random=False))
def test_snapshot_is_valid_exactly_when_repr_is_unchanged(tree, leaf, rng):
    before, snapshot = repr(tree), Snapshot({"tree": tree})
    inner = tree
    while isinstance(inner, list | dict) and inner:
        parent, key = inner, rng.choice([*inner] if isinstance(inner, dict) else range(len(inner)))
        inner = parent[key]
    parent[key] = leaf
    assert snapshot.is_valid() == (repr(tree) == before)
    snapshot.restore()
    assert repr(tree) == before
