"""Captured state of every kind gives the eager result: guarded, or by running eagerly."""

import decimal
import math
import string
import subprocess
import sys
import warnings

import numpy as np
import pytest
import sklearn

import tinygrad_ml as tg
from tinygrad_ml import nn
from tinygrad_ml.compiler.frontend.guards.origins import get_namespace_origin

PRELUDE = """
import argparse, array, configparser, contextvars, copy, ctypes, dataclasses, datetime, decimal
import enum, fractions, functools, heapq, importlib, io, itertools, json, logging, math, operator
import os, pathlib, queue, random, re, secrets, string, sys, threading, time, types, uuid, weakref
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from concurrent.futures import Future, ThreadPoolExecutor
import numpy as np, pandas as pd, polars as pl, tinygrad_ml as tg
from scipy import interpolate, sparse, spatial, stats
from sklearn import compose, decomposition, pipeline, preprocessing, tree
class C:
    k = 1
c = C()
@dataclasses.dataclass
class D:
    k: object = 1
"""

# Setup, an expression that the function multiplies its argument by, and a change.
# fmt: off
GUARDED = [
    ("d = frozendict(a=[1])", "d['a'][0]", "d['a'][0] = 2"),
    ("d = {'a': 1}; v = d.values()", "sum(v)", "d['a'] = 2"),
    ("d = OrderedDict(a=[1]); v = d.items()", "[*v][0][1][0]", "d['a'][0] = 2"),
    ("d = {'a': 1}; v = d.keys()", "len(v)", "d['b'] = 2"),
    ("d = UserDict(a=1); v = d.values()", "sum(v)", "d['a'] = 2"),
    ("d = ChainMap({'a': 1}); v = types.MappingProxyType(d)", "v['a']", "d['a'] = 2"),
    ("d = defaultdict(lambda: 1)", "d.default_factory()", "d.default_factory = lambda: 2"),
    ("e = threading.Event()", "1 + e.is_set()", "e.set()"),
    ("p = configparser.ConfigParser(); p['s'] = {'k': '1'}", "p.getint('s', 'k')",
     "p['s']['k'] = '2'"),
    ("q = queue.Queue()", "1 + q.qsize()", "q.put(1)"),
    ("u = Future()", "1 + u.done()", "u.set_result(1)"),
    ("s = pl.Series([1.0])", "s[0]", "s[0] = 2.0"),
    ("s = pl.DataFrame({'a': [1.0]})", "s['a'].sum()", "s[0, 'a'] = 2.0"),
    ("s = pd.Series([1.0], name=1)", "s.name", "s.name = 2"),
    ("s = pd.Series([[1]])", "s[0][0]", "s[0][0] = 2"),
    ("s = pd.DataFrame({'a': [1]}); s.attrs['k'] = 1", "s.attrs['k']", "s.attrs['k'] = 2"),
    ("s = pd.array([1, 5])", "int(s[0])", "s[0] = 2"),
    ("s = pd.Categorical([1, 2])", "int(s[0])", "s[0] = 2"),
    ("s = pd.DataFrame({'a': [1]}); at = s.iloc", "int(at[0, 0])", "s.iloc[0, 0] = 2"),
    ("b = bytearray([1]); m = memoryview(b)", "m[0]", "b[0] = 2"),
    ("b = array.array('d', [1])", "b[0]", "b[0] = 2"),
    ("n = ctypes.c_double(1)", "n.value", "n.value = 2"),
    ("n = (ctypes.c_int * 2)(1, 1)", "n[1]", "n[1] = 2"),
    ("a = np.array([(1, 2)], 'i4,i4'); r = a[0]", "int(r['f0'])", "a[0] = (2, 2)"),
    ("a = np.array([None]); a[0] = [1]", "a[0][0]", "a[0][0] = 2"),
    ("p = np.polynomial.Polynomial([1.0])", "p(0.0)", "p.coef[0] = 2"),
    ("d = [1]; t = t'{d}'", "t.values[0][0]", "d[0] = 2"),
    ("UNSET = sentinel('UNSET'); k = UNSET", "1 if k is UNSET else k", "k = 2"),
    ("g = lambda owner, name: getattr(owner, name, 1.0)", "g(c, 'late')", "c.late = 2"),
    ("g = lambda owner, name: getattr(owner, name, 1.0)", "g(c, 'late')", "C.late = 2"),
    ("g = lambda owner, name: getattr(owner, name, 'k'); c.z = 1", "g(c, 'z')", "c.z = 2"),
    ("g = getattr; c.z = 1", "g(c, 'z')", "c.z = 2"),
    ("c.z = 1", "functools.reduce(getattr, ['z'], c)", "c.z = 2"),
    ("c.z = 1; g = operator.attrgetter('z')", "g(c)", "c.z = 2"),
    ("c.z = 1", "int('{0.z}'.format(c))", "c.z = 2"),
    ("c.z = 1; template = '{c.z:d}'", "int(template.format_map({'c': c}))", "c.z = 2"),
    ("c.z = 1; C.__str__ = lambda self: str(self.z)", "int(f'{c}')", "c.z = 2"),
    ("c.z = 1", "int('%(z)s' % vars(c))", "c.z = 2"),
    ("a, b = D(), D()", "1 + (a == b)", "a.k = 2"),
    ("a = D()", "1 + (a in [D(2)])", "a.k = 2"),
    ("a = D()", "len(repr(a))", "a.k = 22"),
    ("a = D()", "dataclasses.replace(a).k", "a.k = 2"),
    ("a, b = types.SimpleNamespace(_k=1), types.SimpleNamespace(_k=1)", "1 + (a == b)", "a._k = 2"),
    ("a, b = argparse.Namespace(), argparse.Namespace()", "1 + (a == b)", "a.k = 2"),
    ("k = 1; text = 'k + c.k'", "eval(text)", "k = 2"),
    ("k1 = 1; g = lambda name: globals()[name]", "g('k' + str(1))", "k1 = 2"),
    ("g = lambda name: globals().get(name, 1)", "g('k' + str(1))", "k1 = 2"),
    ("class E(enum.Enum): A = [1]", "E.A.value[0]", "E.A.value[0] = 2"),
    ("class E(enum.Enum): A = [1]", "E['A'].value[0]", "E.A.value[0] = 2"),
    ("v = contextvars.ContextVar('v', default=[1])", "v.get()[0]", "v.get()[0] = 2"),
    ("v = contextvars.ContextVar('v')", "2 if v.get(1) is None else 1", "v.set(None)"),
    ("local = threading.local()", "getattr(local, 'k', 1)", "local.k = 2"),
    ("w = weakref.WeakValueDictionary(a=c)", "w['a'].k", "c.k = 2"),
    ("w = weakref.WeakKeyDictionary({c: 1})", "w[c]", "w[c] = 2"),
    ("w = weakref.ref(c)", "2 if w() is None else w().k", "del c"),
    ("C.get = lambda self: self.k; w = weakref.WeakMethod(c.get)", "w()()", "c.k = 2"),
    ("C.g = functools.partialmethod(lambda self, d: d[0], d := [1])", "c.g()", "d[0] = 2"),
    ("C.g = functools.singledispatchmethod(lambda self, n: self.k)", "c.g(0)", "c.k = 2"),
    ("d = [1]; g = np.frompyfunc(lambda a, b: d[0], 2, 1)", "g(0, 0)", "d[0] = 2"),
    ("d = [1]; g = np.vectorize(lambda a: d[0], otypes=[float])", "g(0)", "d[0] = 2"),
    ("error = ValueError(1)", "error.args[0]", "error.args = (2,)"),
    ("from os import environ as env", "len(env.get('JIT_K', 'a'))", "env['JIT_K'] = 'ab'"),
    ("log = logging.Logger('a', 20)", "1 + log.isEnabledFor(10)", "log.level = 5; log._cache = {}"),
    ("r = np.random.default_rng(0)", "copy.deepcopy(r).random()", "r.random()"),
    ("path.write_text('1')", "int(path.read_text())", "path.write_text('22')"),
    ("np.savetxt(path, [1])", "np.loadtxt(path)", "np.savetxt(path, [-2])"),
    ("", "1 + path.exists()", "path.touch()"),
    ("s = stats.norm(0, 1)", "s.pdf(0)", "s.args = (0, 2)"),
    ("s = interpolate.CubicSpline([0, 1], [1, 2])", "s(0)", "s.c[-1] = 5"),
    ("s = sparse.csr_array([[1.0]])", "s.sum()", "s[0, 0] = 2"),
    ("s = spatial.KDTree([[1.0]])", "s.query([0])[0]", "s.__init__([[2.0]])"),
    ("s = tree.DecisionTreeRegressor().fit([[0]], [1])", "s.predict([[0]])",
     "s.tree_.value[:] = 2"),
    ("s = pipeline.make_pipeline(preprocessing.StandardScaler(), decomposition.PCA())"
     ".fit([[0], [2]])", "s.transform([[3]])[0]", "s.fit([[0], [4]])"),
    ("s = compose.make_column_transformer((preprocessing.MinMaxScaler(), [0])).fit([[0], [2]])",
     "s.transform([[3]])[0]", "s.fit([[0], [4]])"),
    ("a = D([1]); p = pathlib.Path('a/b'); log = logging.getLogger('a')",
     "log.info('%s', p) or a.k[0] * len(str(p / 'c')) * len(p.name)", "a.k[0] = 2"),
    ("a = argparse.Namespace(k=1, p=pathlib.Path(), log=logging.getLogger(), out=sys.stderr)",
     "a.k", "a.k = 2"),
    ("a = dict(k=1, p=pathlib.Path(), e=enum.Enum('E', 'A').A, t=datetime.date(2000, 1, 1), "
     "n=decimal.Decimal(1), r=re.compile('a'), l=threading.Lock(), u=uuid.uuid4(), o=int | None)",
     "a['k']", "a['k'] = 2"),
    ("k = 1", "namedtuple('P', 'a')(k).a + dataclasses.make_dataclass('Q', ['a'])(1).a", "k = 2"),
    ("g = functools.lru_cache(lambda n: [n]); g(1)", "g(1)[0]", "g(1)[0] = 2"),
    ("k = 1", "importlib.import_module('math').sqrt(k) + random.Random(0).random()", "k = 4"),
    ("c.data = [1] * 50; g = lambda owner: (owner or c).data[0]", "g(c)", "c.data[0] = 2"),
    ("c.data = [1] * 50; g = lambda owner: owner.data[0]", "g(tg.Value([1.0])) * g(c)",
     "c.data[0] = 2"),
    ("m = tg.nn.Dropout(0.5)", "1 + m.training", "m.eval()"),
    ("m = tg.nn.Module(); m.parts = D([tg.Value(1.0)])", "len(m.parameters())",
     "m.parts.k.append(tg.Value(1.0))"),
    ("c.data = [1] * 50; pool = ThreadPoolExecutor(1)", "pool.submit(lambda: c.data[0]).result()",
     "c.data[0] = 2"),
    ("k = 1\nclass A:\n def __init__(self): self.k = k\ng = lambda: A()", "g().k", "k = 2"),
    ("c.data = [2] * 50; on = False", "c.data[0] if on else 1", "on = True"),
]

# Setup, an expression, a change, and what the warning names.
UNGUARDABLE = [
    ("i = itertools.cycle([1, 2]); [next(i) for _ in 'abc']", "next(i)", "", "`i`"),
    ("i = itertools.product([1, 2, 3], repeat=3)", "sum(next(i))", "", "`i`"),
    ("def g(): yield from itertools.count()\ni = g(); next(i)", "next(i)", "", "`i`"),
    ("c.steps = itertools.count()", "next(c.steps)", "", "c.steps"),
    ("g = itertools.count().__next__", "g()", "", "`g`"),
    ("s = io.StringIO('1')", "int(s.getvalue())", "s.write('2')", "StringIO"),
    ("q = queue.SimpleQueue()", "1 + q.qsize()", "q.put(1)", "SimpleQueue"),
    ("n = ctypes.c_int(1); p = ctypes.pointer(n)", "p[0]", "n.value = 2", "`p`"),
    ("lock = threading.Lock()", "1 + lock.locked()", "lock.acquire()", "locked"),
    ("q = queue.Queue(); [*map(q.put, range(9))]", "q.get()", "", "q\\."),
    ("k = 1; g = lambda: globals()", "g()[chr(107)]", "k = 2", "globals"),
    ("sys.modules['jit_k'] = m = types.ModuleType('jit_k'); m.k = 1",
     "importlib.import_module('jit_k').k", "m.k = 2", "jit_k"),
    ("sys.modules['jit_k'] = m = types.ModuleType('jit_k'); m.k = 1",
     "sys.modules['jit_k'].k", "m.k = 2", "sys.modules"),
    ("d = [1]; box = logging.Filter(); box.g = lambda: d[0]", "box.g()", "d[0] = 2", "lambda"),
]

VOLATILE = [
    "np.random.default_rng().normal()", "np.random.default_rng(None).normal()",
    "np.random.RandomState().rand()", "np.random.Generator(np.random.PCG64()).random()",
    "stats.qmc.Halton(1).random(1)[0]", "random.Random().random()",
    "random.SystemRandom().random()", "secrets.randbits(50)", "uuid.uuid4().int % 2**50",
    "int.from_bytes(os.urandom(6))", "time.perf_counter_ns()",
    "functools.partial(time.perf_counter_ns)()", "datetime.datetime.now().timestamp()",
    "pd.Timestamp.now().value % 2**50",
]
# fmt: on


@pytest.fixture
def load_script(tmp_path, monkeypatch):
    monkeypatch.setenv("JIT_K", "a")
    monkeypatch.setitem(sys.modules, "jit_k", None)

    def load(setup, expression):
        (tmp_path / "k.txt").unlink(missing_ok=True)
        monkeypatch.setenv("JIT_K", "a")
        namespace = {"__name__": "script", "path": tmp_path / "k.txt"}
        exec(f"{PRELUDE}\n{setup}\ndef f(x): return x * ({expression})", namespace)
        return namespace

    return load


def call_around_change(namespace, function, change):
    results = [function(np.ones(1)) for _ in range(3)]
    exec(change, namespace)
    return np.ravel(results + [function(np.ones(1)) for _ in range(2)]).tolist()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("setup", "expression", "change"), GUARDED)
def test_guarded_state_compiles_and_matches_eager(load_script, setup, expression, change):
    namespace = load_script(setup, expression)
    expected = call_around_change(namespace, namespace["f"], change)
    assert expected[0] != expected[-1]
    namespace = load_script(setup, expression)
    compiled = tg.jit(namespace["f"])
    assert call_around_change(namespace, compiled, change) == pytest.approx(expected)
    assert 1 <= len(compiled._specializations) <= 3


@pytest.mark.parametrize(("setup", "expression", "change", "name"), UNGUARDABLE)
def test_unguardable_state_runs_eagerly_with_one_warning(
    load_script, setup, expression, change, name
):
    namespace = load_script(setup, expression)
    expected = call_around_change(namespace, namespace["f"], change)
    assert len(set(expected)) > 1
    namespace = load_script(setup, expression)
    with pytest.warns(UserWarning, match=f"runs eagerly.*{name}.*pass the result") as caught:
        assert call_around_change(namespace, tg.jit(namespace["f"]), change) == expected
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("expression", VOLATILE)
def test_entropy_and_clocks_are_read_on_every_call(load_script, expression):
    namespace = load_script("", expression)
    with pytest.warns(UserWarning, match="runs eagerly") as caught:
        results = call_around_change(namespace, tg.jit(namespace["f"]), "")
    assert len(set(results)) == 5 and len(caught) == 1


def test_fallback_repeats_no_side_effect(capsys):
    compiled = tg.jit(lambda x: print("call") or x + np.random.default_rng().normal())
    with pytest.warns(UserWarning, match="unseeded"):
        compiled(1.0), compiled(1.0)
    assert capsys.readouterr().out == "call\n" * 2


class UnseededNoise(nn.Linear):
    seed = None

    def forward(self, x):
        if self.training:
            x = x + np.random.default_rng(self.seed).normal(size=x.shape)
        return super().forward(x)


def test_fit_draws_new_noise_for_each_batch():
    x, model = np.zeros((4, 3), np.float32), UnseededNoise(3, 1)
    optimizer = tg.optim.SGD(model.parameters(), lr=1e-12)
    with pytest.warns(UserWarning, match="unseeded") as caught:
        history = tg.fit(model, x, x[:, 0], loss=nn.mse_loss, epochs=6, optimizer=optimizer)
    assert len(caught) == 1 and not history.compiled
    assert len({round(loss, 5) for loss in history.loss}) == 6


def test_fit_consumes_an_iterator_as_eager_code_does():
    def train(jit):
        tg.seed(0)
        scales, x = (1 / n for n in range(1, 99)), np.ones((4, 3), np.float32)

        def loss(prediction, target):
            return nn.mse_loss(prediction, target) * next(scales)

        return tg.fit(nn.Linear(3, 1), x, x[:, 0], loss=loss, epochs=3, batch_size=3, jit=jit).loss

    with pytest.warns(UserWarning, match="`scales`"):
        assert train(jit=True) == train(jit=False)


def test_fit_compiles_after_a_library_fills_its_cache():
    scale, x = np.vectorize(lambda n: 2.0 * n, otypes=[float]), np.ones((4, 3), np.float32)

    def loss(prediction, target):
        return nn.mse_loss(prediction, target) * float(scale(1))

    assert tg.fit(nn.Linear(3, 1), x, x[:, 0], loss=loss, epochs=1).compiled


@pytest.mark.parametrize(
    "read", ["loss.data", "(loss * 1).data", "loss.data if x.ndim else self.data"]
)
def test_unread_data_has_no_guards(load_script, read):
    def count_guards(sample_count):
        setup = f"""
class Trainer:
    @tg.jit
    def step(self, x):
        loss = (self.w * x).sum()
        return {read}
trainer = Trainer()
trainer.w, trainer.data = tg.Value(2.0), [(np.ones(2), [n]) for n in range({sample_count})]
"""
        namespace = load_script(setup, "1")
        with warnings.catch_warnings(action="error"):
            for _ in range(12):
                assert namespace["trainer"].step(np.ones(2)) == 4
                namespace["trainer"].data.append(None)
        (specialization,) = namespace["Trainer"].step._specializations
        return len(specialization.compiled.snapshot._guards)

    assert count_guards(200) == count_guards(2)


@pytest.mark.filterwarnings("error::UserWarning")
def test_frozendict_and_sentinel_as_arguments_and_results():
    UNSET = sentinel("UNSET")
    compiled = tg.jit(lambda batch: frozendict(y=2 * batch["x"], mask=batch["mask"]))
    for x in map(float, range(12)):
        result = compiled(frozendict(x=x, mask=UNSET))
        assert type(result) is frozendict and result == {"y": 2 * x, "mask": UNSET}


LAZY_PROGRAM = """
lazy import numpy as np
lazy import settings
lazy import missing_module
lazy from settings import scales
import tinygrad_ml as tg

@tg.jit
def scale(x):
    return missing_module.k if x is None else np.tanh(x) * settings.k * scales[0]

assert scale(50.0) == scale(50.0) == 6 and scale.kernels()
settings.k, scales[0] = 5, 7
assert scale(50.0) == 35
model = tg.nn.MLP(2, [4, 2], dropout=0.1)
assert tg.fit(model, np.eye(2), [0, 1], loss=tg.nn.cross_entropy, epochs=2).compiled
"""


@pytest.mark.parametrize("mode", ["normal", "all"])
def test_lazy_imports_compile(tmp_path, mode):
    (tmp_path / "settings.py").write_text("k = 2\nscales = [3]")
    (tmp_path / "program.py").write_text(LAZY_PROGRAM)
    options = ["-X", f"lazy_imports={mode}", "-W", "error::UserWarning"]
    subprocess.run([sys.executable, *options, tmp_path / "program.py"], check=True)


@pytest.mark.parametrize(
    ("name", "filename", "expected"),
    [
        ("numpy.linalg", "/opt/vendor/numpy/linalg/__init__.py", "LIBRARY"),
        ("numpy", "/opt/vendor/numpy/__init__.py", "LIBRARY"),
        ("statistics", "/home/me/statistics.py", "USER"),
        ("rich", "/home/me/rich.py", "USER"),
        ("mine", "/usr/lib/python3.15/site-packages/mine.py", "USER"),
    ],
)
def test_origin_does_not_depend_on_the_install_path(name, filename, expected):
    assert get_namespace_origin({"__name__": name, "__file__": filename}).name == expected


# fmt: off
UNUSED_STATE = [
    ("i = itertools.count(); k = 1", "k or next(i)", "k = 2"),
    ("c.i = (n for n in range(9)); c.k = 1", "c.k or next(c.i)", "c.k = 2"),
    ("d = {'k': [1], 'rows': itertools.count()}", "d['k'][0]", "d['k'][0] = 2"),
    ("c.d = {'k': 1, 'rows': [itertools.count()]}", "c.d['k']", "c.d['k'] = 2"),
    ("a = argparse.Namespace(k=1, file=io.StringIO())", "a.k", "a.k = 2"),
    ("k = 1\ndef g(): print(f'{time.time():.1f}', datetime.datetime.now().isoformat())",
     "g() or k", "k = 2"),
    ("k = 1\ndef g():\n t = time.time()\n r = k\n logging.debug('%s', round(time.time() - t))\n"
     " return r", "g()", "k = 2"),
]
LIBRARY_STATE = [
    ("import sklearn; s = preprocessing.Normalizer().fit([[1]])",
     "1 + (type(s.transform([[1]])) is np.ndarray)",
     "sklearn.set_config(transform_output='pandas')"),
    ("d = decimal.Decimal(1)", "float(d / 3)", "decimal.getcontext().prec = 2"),
    ("def g():\n try: return np.isinf(np.float64(1) / 0)\n except FloatingPointError: return 2",
     "g()", "np.seterr(divide='raise')"),
    ("t = string.Template('2')", "int(t.substitute())",
     "string.Template.substitute = string.Template.is_valid"),
    ("", "math.cos(0)", "math.cos = math.sin"),
]
# fmt: on


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("setup", "expression", "change"), UNUSED_STATE)
def test_unused_iterators_and_logged_clocks_compile(load_script, setup, expression, change):
    namespace = load_script(setup, expression)
    assert call_around_change(namespace, tg.jit(namespace["f"]), change) == [1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "expression",
    ["d['k'] or next(d['i'])", "d['k'] or next([*d.values()][1])", "d['k'] or g()"],
)
def test_branch_that_starts_using_an_iterator_skips_no_item(load_script, expression):
    setup = "d = {'k': 9, 'i': itertools.count(1)}\ndef g():\n try: return next(d['i'])\n except: 0"
    namespace = load_script(setup, expression)
    with pytest.warns(UserWarning, match="runs eagerly"):
        results = call_around_change(namespace, tg.jit(namespace["f"]), "d['k'] = 0")
    assert results == [9, 9, 9, 1, 2]


@pytest.mark.parametrize(
    "body",
    [
        "return 1 if time.time() > 0 else 2",
        "t = time.time(); print(t); u = t // 1e12; return u",
        "log = []; log.append(time.time()); return log[0]",
        "log = [0]; log[0] = time.time(); return log[0]",
    ],
)
def test_clock_that_can_affect_the_result_runs_eagerly(load_script, body):
    with pytest.warns(UserWarning, match="runs eagerly.*time"):
        tg.jit(load_script(f"def g(): {body}", "g()")["f"])(1.0)


@pytest.mark.parametrize(("setup", "expression", "change"), LIBRARY_STATE)
def test_library_options_and_patches_cause_a_retrace(
    load_script, monkeypatch, setup, expression, change
):
    monkeypatch.setattr(string.Template, "substitute", string.Template.substitute)
    monkeypatch.setattr(math, "cos", math.cos)
    namespace = load_script(setup, expression)
    with sklearn.config_context(), decimal.localcontext(), np.errstate(divide="ignore"):
        results = call_around_change(namespace, tg.jit(namespace["f"]), change)
        assert results[0] != results[-1] == namespace["f"](1.0)
