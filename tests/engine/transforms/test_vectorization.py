import threading

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.engine.transforms.loop_reference import assert_trees_close, loop_map, to_numpy
from tinygrad_ml import Value, nn

X = np.random.default_rng(0).normal(size=(4, 3))
eager_and_compiled = pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "jit"])


@eager_and_compiled
def test_axes_follow_trees_and_keywords(wrap):
    def f(pair, shared, *, scale):
        return {"sum": (pair["a"] + pair["b"]) * scale, "rest": (shared * 2, 1.5)}

    mapped = tg.vmap(f, ({"b": None, "a": -1}, None), {"sum": 1, "rest": (None, 0)})
    result = wrap(mapped)({"a": X, "b": X[:, 0]}, X, scale=X[0])
    assert_trees_close(result, {"sum": (X + X[:, :1]) * X[0], "rest": (X * 2, np.full(3, 1.5))})


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.uint8, bool, ">f8"])
def test_arrays_keep_numpy_types_and_share_no_memory(dtype):
    x = np.abs(3 * X).astype(dtype)
    results = tg.vmap(lambda row: (row, row[::-1], row.sum() * 2, row.argmax()))(x)
    native = x.astype(x.dtype.newbyteorder("="))
    assert_trees_close(results, (native, native[:, ::-1], x.sum(1) * 2, x.argmax(1)), 1e-6)
    assert all(type(y) is np.ndarray and not np.shares_memory(x, y) for y in results)


@pytest.mark.parametrize("size", [0, 1, 5])
@pytest.mark.parametrize("chunk_size", [None, 1, 2, 9])
def test_any_batch_size_and_chunk_size(size, chunk_size):
    x, w = Value(np.linspace(0, 1, size * 6).reshape(size, 6)), Value(X[:3])
    y = tg.vmap(lambda row: (row.reshape(-1, 3) @ w)[[1, 0]], chunk_size=chunk_size)(x)
    expected = (x.reshape(size, 2, 3) @ w)[:, ::-1]
    assert_trees_close(y, expected)
    assert_trees_close(*[tg.gradients(tg.sin(z).sum(), [x, w]) for z in (y, expected)])


def _multiply_without_grad(x, w):
    with tg.no_grad():
        constant = x * w
    return constant * x * w


GRADIENT_FLOW_CASES = {
    "detach": lambda x, w: x * (x * w).detach() * w,
    "detach_leaves": lambda x, w: x.detach() * w + w.detach() * x * x,
    "data": lambda x, w: x * x.data * w * w.data,
    "no_grad": _multiply_without_grad,
    "new_leaf": lambda x, w: Value((x * w).numpy()) * x * w,
    "softplus_at_zero": lambda x, w: tg.softplus(x * w - (x * w).data),
    "mixed_dtypes": lambda x, w: x.astype(np.float32) * w + tg.sin(w.astype(np.float32)),
    "inner_gradients": lambda x, w: tg.gradients(tg.sin(x * w).sum(), [w])[0],
    "inner_gradients_of_example": lambda x, w: tg.gradients(tg.sin(x * w).sum(), [x])[0],
    "inner_hessian": lambda x, w: tg.hessian(lambda z: tg.sin(z @ w) * z.detach().sum())(x),
}


@eager_and_compiled
@pytest.mark.parametrize("name", GRADIENT_FLOW_CASES)
def test_gradients_flow_as_in_a_loop(name, wrap):
    def differentiate(transform):
        x, w = Value(X), Value(X[0])

        def step():
            y = transform(lambda row: GRADIENT_FLOW_CASES[name](row, w))(x)
            first = tg.gradients((y**2).sum(), [x, w])
            sum((grad**2).sum() for grad in first).backward()
            return y, first

        return (wrap(step) if transform is tg.vmap else step)(), x.grad, w.grad

    assert_trees_close(differentiate(tg.vmap), differentiate(loop_map), 1e-5)


SINGULAR_CASES = {
    "square_of_root": lambda x: tg.sqrt(x) ** 2,
    "broadcast_square": lambda x: (2 * (r := tg.sqrt(x[0]))) * X[0] * X * r,
    "masked": lambda x: tg.where(x > 0, tg.sqrt(x), 0.0),
    "indexed": lambda x: tg.sqrt(x)[1],
    "infinite": lambda x: tg.sqrt(x),
    "indeterminate": lambda x: tg.cos(tg.sqrt(x)),
    "squared_norm": lambda x: tg.sqrt(tg.sum(x * x)) ** 2,
    "entropy": lambda x: x * tg.log(x),
    "cube_root": lambda x: (x**3) ** (1 / 3),
    "determinant": lambda x: tg.linalg.det(tg.sqrt(x) * X[:3] + np.eye(3)),
    "solve": lambda x: tg.linalg.solve(X[:3], tg.sqrt(x)),
    "sort": lambda x: tg.sort(tg.sqrt(x) + X[0]),
    "product": lambda x: (tg.sqrt(x)[:, None] @ X[:1])[1],
}


@eager_and_compiled
@pytest.mark.parametrize("name", SINGULAR_CASES)
def test_singular_points_give_the_results_of_a_loop(name, wrap):
    x, f = np.array([[0.0, 1.0, 2.0], [0.0, 0.0, 0.0], [3.0, 1.0, 0.5]]), SINGULAR_CASES[name]

    def differentiate(transform, x):
        return (
            tg.grad(lambda x: transform(f)(x).sum())(x),
            tg.grad(lambda x: transform(f)(x)[2].sum())(x),
            transform(tg.grad(lambda row: f(row).sum()))(x),
            transform(lambda row: tg.jvp(f, (row,), (X[0],))[1])(x),
        )

    assert_trees_close(wrap(lambda x: differentiate(tg.vmap, x))(x), differentiate(loop_map, x))


@pytest.mark.parametrize("name", SINGULAR_CASES)
def test_a_batched_jacobian_has_the_rows_of_vjp_at_singular_points(name):
    def f(x):
        return tg.concatenate([SINGULAR_CASES[name](x[:3]), x], axis=None)

    x = np.arange(40.0)
    y, compute_vjp = tg.vjp(f, x)
    assert_trees_close(tg.jacobian(f)(x), np.stack([compute_vjp(row)[0] for row in np.eye(y.size)]))


def test_a_zero_cotangent_of_one_example_is_structural():
    _, compute_vjp = tg.vjp(tg.sqrt, 0.0)
    assert tg.vmap(compute_vjp)(np.array([0.0, 1.0]))[0].tolist() == [0.0, np.inf]


def test_a_vjp_keeps_the_weights_of_its_forward_pass():
    w = Value(2.0)
    _, compute_vjp = tg.vjp(lambda x: x * w * w, 1.0)
    w.data = 5.0
    (result,) = tg.vmap(compute_vjp)(np.array([1.0, 10.0]))
    result.sum().backward()
    assert (result.tolist(), w.grad) == ([4.0, 40.0], 44.0)


@eager_and_compiled
def test_nested_calls_capture_enclosing_examples(wrap):
    def compute_distances(transform, x):
        def f(a):
            return transform(lambda b: transform(lambda c: tg.sin(a - b * c).sum())(b))(x)

        return transform(f)(x)

    def differentiate(transform):
        return tg.value_and_grad(lambda x: (compute_distances(transform, x) ** 2).sum())

    assert_trees_close(wrap(differentiate(tg.vmap))(X), differentiate(loop_map)(X))
    assert_trees_close(
        wrap(lambda x: compute_distances(tg.vmap, x))(X), compute_distances(loop_map, X)
    )


def test_a_compiled_function_reads_current_floats_and_parameters():
    w = Value(1.0)
    f = tg.jit(lambda x, scale: tg.vmap(lambda row: (scale * 2) * row * w.data)(x))
    for scale in (1.0, 3.0):
        w.data = scale + 1
        x = X.astype(np.float32)
        assert_trees_close(f(x, scale), x * scale * 2 * w.data, 1e-6)


@eager_and_compiled
def test_per_example_gradients_of_a_convolutional_network(wrap):
    model = nn.Sequential(
        nn.Embedding(7, 4), nn.Conv2d(1, 2, 2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 3)
    )
    tokens, labels = np.arange(20).reshape(4, 1, 5) % 7, np.array([0, 2, 1, 2])

    def compute_gradients(x, label):
        return tg.gradients(nn.cross_entropy(model(x[None]), label[None]), model.parameters())

    expected = loop_map(compute_gradients)(tokens, labels)
    assert_trees_close(wrap(tg.vmap(compute_gradients))(tokens, labels), expected, 1e-5)


@eager_and_compiled
def test_an_index_out_of_range_raises_instead_of_reading_another_example(wrap):
    f = wrap(tg.vmap(lambda row, index: row[index]))
    assert_trees_close(f(X, np.array([0, -1, 2, 1])), X[range(4), [0, -1, 2, 1]])
    with pytest.raises(IndexError, match="3"):
        f(X, np.array([3, 0, 0, 0]))


def test_random_draws_differ_between_examples_and_calls_but_not_between_modes():
    def draw(chunk_size=None):
        inner = tg.vmap(lambda _: tg.stack([tg.rand(2), tg.rand(2)]))
        return tg.vmap(inner, chunk_size=chunk_size)(X)

    results = []
    for function in (draw, tg.jit(draw), lambda: draw(3)):
        tg.seed(0)
        results.append(tg.stack([function(), function()]).numpy())
    assert len(np.unique(results[0])) == results[0].size
    assert_trees_close(results[1:], results[:1] * 2, 0)
    masks = tg.vmap(nn.Dropout(0.5))(np.ones((200, 40))).numpy()
    assert len(np.unique(masks, axis=0)) == 200 and abs(masks.mean() - 1) < 0.05


def test_a_function_without_draws_leaves_the_random_stream_alone():
    tg.seed(0)
    expected = tg.rand().item()
    tg.seed(0)
    tg.vmap(tg.sin)(X)
    assert tg.rand().item() == expected


@eager_and_compiled
@pytest.mark.parametrize(
    "write",
    [
        lambda w, x: setattr(w, "data", x),
        lambda w, x: setattr(w, "data", w.data + 1),
        lambda w, x: w.data.__setitem__(0, x[0]),
        lambda w, x: w.grad.__iadd__(x),
        lambda w, x: (w * x).sum().backward(),
    ],
)
def test_a_write_to_shared_state_raises_and_changes_nothing(write, wrap):
    w = Value(np.ones(3), label="w")
    with pytest.raises(RuntimeError, match="of 'w', which all examples of vmap share"):
        wrap(tg.vmap(lambda x: write(w, x)))(X)
    assert (w.tolist(), w.grad.tolist()) == ([1, 1, 1], [0, 0, 0])


def test_backward_inside_works_on_local_leaves_only():
    def f(row):
        leaf = Value(row)
        (leaf**2).sum().backward()
        return leaf.grad

    assert_trees_close(tg.vmap(f)(X), 2 * X)
    with pytest.raises(RuntimeError, match="through a mapped argument"):
        tg.vmap(lambda row: row.sum().backward())(Value(X))


def _catch_error(x):
    try:
        return x * float(x[0])
    except RuntimeError:
        return x


def _accumulate_into_enclosing_example(row):
    total = row * 0
    return tg.vmap(total.__iadd__)(row)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x if x[0] > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x.__iadd__(1),
        np.zeros(3).__iadd__,
        _catch_error,
        _accumulate_into_enclosing_example,
    ],
)
def test_untraceable_code_raises(f):
    with pytest.raises(tg.CompileError, match="^vmap cannot trace f: "):
        tg.vmap(f)(X)


def test_an_escaped_example_raises():
    escaped = []
    tg.vmap(escaped.append)(Value(X))
    for use in (lambda x: x * escaped[0], tg.vmap(lambda x: x * escaped[0])):
        with pytest.raises(tg.CompileError, match="kept and used afterwards"):
            use(X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tg.vmap(tg.add)(X, X.T), ValueError, "0 has size 4, and axis 0 of argument 1"),
        (lambda: tg.vmap(tg.add, (0,))(X, X), ValueError, "one entry for each"),
        (lambda: tg.vmap(tg.sin, 2)(X), ValueError, "axis 2 of argument 0, which has 2 axes"),
        (lambda: tg.vmap(tg.sin)([1.0, 2.0]), ValueError, "convert it with np.array"),
        (lambda: tg.vmap(tg.sin, None)(X), ValueError, "selects none"),
        (lambda: tg.vmap(tg.sin, ((0, 0),))(X), ValueError, "does not have that structure"),
        (lambda: tg.vmap(tg.sin, 0.5)(X), TypeError, "integers and None"),
        (lambda: tg.vmap(tg.sin, 0, None)(X), ValueError, "depends on the example"),
        (lambda: tg.vmap(tg.sin, 0, 2)(X), ValueError, "out_axes selects axis 2"),
        (lambda: tg.vmap(tg.add)(X, nn.ReLU()), TypeError, "argument 1, which holds a ReLU"),
        (lambda: tg.vmap(tg.sin, chunk_size=0), ValueError, "chunk_size"),
        (lambda: tg.vmap(X), TypeError, "f must be a function"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_another_thread_runs_eagerly_during_the_trace():
    results = []

    def f(x):
        thread = threading.Thread(target=lambda: results.append((Value(2.0) * 3).item()))
        thread.start()
        thread.join()
        return x

    tg.vmap(f)(X)
    assert results == [6.0]


class Rowwise(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(3, 1)

    def forward(self, x):
        return tg.vmap(self.layer)(x)


def test_a_module_that_uses_vmap_trains_checks_and_draws():
    tg.seed(0)
    model, x = Rowwise(), np.random.default_rng(0).normal(size=(64, 3))
    y = x @ [[1.0], [-2.0], [0.5]]
    assert tg.gradcheck(model, X)
    assert not tg.gradcheck(tg.vmap(lambda row: row * row.detach()), X)
    assert "<svg" in tg.draw(model(X).sum())._repr_svg_()
    optimizer = tg.optim.SGD(model.parameters(), lr=0.2)
    tg.fit(model, x, y, loss=nn.mse_loss, optimizer=optimizer, epochs=40, progress=False)
    np.testing.assert_allclose(tg.predict(model, x), y, atol=1e-3)


@eager_and_compiled
@pytest.mark.parametrize("output_count", [30, 200])
def test_large_jacobians_and_hessians_match_their_formulas(output_count, wrap):
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(output_count, 40)), rng.normal(size=40)
    jacobians = wrap(tg.jacobian(lambda x, s: (s * tg.sin(w @ x), s * s), (0, 1)))(x, 2.0)
    expected = (2 * np.cos(w @ x)[:, None] * w, np.sin(w @ x)), (np.zeros(40), 4.0)
    assert_trees_close(jacobians, expected)
    assert type(jacobians[1][1]) is float
    hessian = tg.hessian(lambda x: tg.sin(w @ x).sum())
    assert_trees_close(wrap(hessian)(x), -w.T * np.sin(w @ x) @ w)
    third = wrap(tg.grad(lambda x: tg.trace(hessian(x))))(x)
    assert_trees_close(to_numpy(third), -(np.cos(w @ x) * (w * w).sum(1)) @ w)


def test_a_large_jacobian_accepts_an_untraceable_rule():
    cube = tg.primitive(lambda x: x**3, lambda grad, out, x: np.asarray(grad) * 3 * x**2)
    x = np.arange(50.0)
    assert_trees_close(tg.jacobian(cube)(x), np.diag(3 * x**2))


@eager_and_compiled
def test_a_user_primitive_matches_a_loop_to_second_order(wrap):
    power_sum = tg.primitive(
        lambda x, y, n: np.sum(x**n) * y,
        backward=lambda grad, out, x, y, n: ((grad @ y) * n * x ** (n - 1), grad * np.sum(x**n)),
    )

    def differentiate(transform, x):
        def compute_loss(row):
            return tg.sin(power_sum(row, x[0], 3)).sum()

        per_example = transform(tg.grad(compute_loss))
        outer = tg.grad(lambda x: transform(compute_loss)(x).sum())
        second = tg.grad(lambda x: (per_example(x) ** 2).sum())
        return transform(compute_loss)(x), per_example(x), outer(x), second(x)

    assert_trees_close(wrap(lambda x: differentiate(tg.vmap, x))(X), differentiate(loop_map, X))
    assert tg.vmap(lambda row: power_sum(row, X[0], 3))(X[:0]).shape == (0, 3)


def _map_scans(transform, x, w):
    def run_scan(row):
        return tg.scan(lambda carry, element: (tg.sin(carry * w + element), carry), w, row)[1]

    return transform(run_scan)(x)


def _scan_maps(transform, x, w):
    def step(carry, row):
        return transform(lambda a, b: tg.sin(a * w + b).sum() * carry[0])(carry, row), carry

    return tg.scan(step, w, x)[1]


@eager_and_compiled
@pytest.mark.parametrize("f", [_map_scans, _scan_maps])
def test_control_flow_matches_a_loop(f, wrap):
    def differentiate(transform):
        return tg.value_and_grad(lambda x, w: (f(transform, x, w) ** 2).sum(), (0, 1))

    assert_trees_close(wrap(differentiate(tg.vmap))(X, X[0]), differentiate(loop_map)(X, X[0]))


def test_a_drawing_folds_the_modules_inside():
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1))
    mapped, direct = (tg.draw(f(Value(X)).sum())._repr_svg_() for f in (tg.vmap(model), model))
    assert mapped.count("Linear") == direct.count("Linear") > 0


def test_gradcheck_names_a_wrong_rule_inside():
    wrong_sine = tg.primitive(np.sin, lambda grad, out, x: grad * out, name="wrong_sine")
    assert tg.gradcheck(tg.vmap(lambda row: wrong_sine(2 * row)), X).culprit == "wrong_sine"


def test_a_compiled_function_notices_a_changed_capture():
    settings = {"scale": 1.0}
    f = tg.jit(tg.vmap(lambda row: row * settings["scale"]))
    for settings["scale"] in (1.0, 2.0):
        assert_trees_close(f(X), X * settings["scale"])
