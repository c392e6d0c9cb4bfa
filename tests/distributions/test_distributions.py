"""Distributions against scipy.stats and finite differences, eager and transformed."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import tinygrad_ml as tg
from tests.distributions.cases import PARAMETER_NAMES, draw_parameters
from tests.engine.finite_differences import assert_derivatives_match
from tinygrad_ml import Value, distributions, nn
from tinygrad_ml.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Independent,
    MultivariateNormal,
    Normal,
    kl_divergence,
    register_kl,
)

for_each_family = pytest.mark.parametrize("names", PARAMETER_NAMES, ids="-".join)
EVENT_NDIMS = {"Normal": 0, "Bernoulli": 0, "Categorical": 1, "MultivariateNormal": 1}


def make_reference(class_name, parameters, batch_shape, index):
    """Return SciPy's distribution at one index of the batch."""
    selected = {}
    for name, x in parameters.items():
        ndim = EVENT_NDIMS[class_name] + ("_" in name)
        selected[name] = np.broadcast_to(x, batch_shape + x.shape[x.ndim - ndim :])[index]
    match class_name, selected:
        case "Normal", _:
            return stats.norm(**selected)
        case "Bernoulli", {"probs": probs}:
            return stats.bernoulli(probs)
        case "Bernoulli", {"logits": logits}:
            return stats.bernoulli(special.expit(logits))
        case "Categorical", _:
            weights = selected["probs"] if "probs" in selected else np.exp(selected["logits"])
            return stats.rv_discrete(values=(range(len(weights)), weights / weights.sum()))
        case _, {"loc": loc, "precision_matrix": precision}:
            return stats.multivariate_normal(loc, np.linalg.inv(precision))
        case _, {"loc": loc, "scale_tril": factor}:
            return stats.multivariate_normal(loc, factor @ factor.T)
    return stats.multivariate_normal(selected["loc"], selected["covariance_matrix"])


def evaluate_reference(reference, x):
    return reference.logpmf(x) if hasattr(reference, "pmf") else reference.logpdf(x)


def to_numpy(x):
    return x.numpy() if isinstance(x, Value) else x


@for_each_family
@pytest.mark.parametrize("seed", range(4))
def test_log_prob_entropy_and_samples_match_scipy(names, seed):
    tg.seed(seed)
    parameters = draw_parameters(np.random.default_rng(seed), *names)
    ours = getattr(distributions, names[0])(**parameters)
    samples = to_numpy(ours.sample((2, 1000)))
    assert samples.shape == (2, 1000, *ours.batch_shape, *ours.event_shape)
    log_probs, entropies = ours.log_prob(samples).numpy(), ours.entropy().numpy()
    for index in np.ndindex(ours.batch_shape):
        reference = make_reference(names[0], parameters, ours.batch_shape, index)
        expected = evaluate_reference(reference, samples[:, :, *index][0, :20])
        assert_allclose(log_probs[:, :, *index][0, :20], expected, 1e-9)
        assert_allclose(entropies[index], reference.entropy(), 1e-9)
    standard_errors = log_probs.std((0, 1)) / np.sqrt(2000)
    assert np.all(abs(log_probs.mean((0, 1)) + entropies) < 5 * standard_errors)
    if names[0] != "Categorical":
        standardized = (samples - ours.mean.numpy()) / ours.stddev.numpy()
        assert_allclose(standardized.mean((0, 1)), 0, atol=5 / np.sqrt(2000))
        assert_allclose(standardized.std(), 1, atol=0.2)


@for_each_family
def test_kl_divergence_matches_a_monte_carlo_estimate(names):
    rng, cls = np.random.default_rng(5), getattr(distributions, names[0])
    tg.seed(0)
    p, q = (cls(**draw_parameters(rng, *names)).expand((2, 3)) for _ in range(2))
    samples = p.sample((4000,))
    log_ratios = (p.log_prob(samples) - q.log_prob(samples)).numpy()
    errors = kl_divergence(p, q).numpy() - log_ratios.mean(0)
    assert np.all(abs(errors) < 5 * log_ratios.std(0) / np.sqrt(4000))
    assert_allclose(kl_divergence(p, p).numpy(), 0, atol=1e-12)


def compute_results(names, *parameters):
    cls = getattr(distributions, names[0])
    p = cls(**dict(zip(names[1:], parameters, strict=True)), validate_args=False)
    q = cls(**draw_parameters(np.random.default_rng(9), *names))
    outcomes = np.ones(p.event_shape)
    return p.log_prob(outcomes), p.entropy(), kl_divergence(p, q), kl_divergence(q, p)


@for_each_family
def test_first_and_second_derivatives(names):
    parameters = draw_parameters(np.random.default_rng(1), *names)
    if "logits" in parameters:
        parameters["logits"].flat[0] = 0.0  # where the stable formulas switch branches

    def compute_loss(*inputs):
        return sum(tg.sum(tg.sin(0.1 * result)) for result in compute_results(names, *inputs))

    assert_derivatives_match(compute_loss, list(parameters.values()))


@for_each_family
def test_jit_vmap_and_scan_match_eager(names):
    parameters = draw_parameters(np.random.default_rng(2), *names)
    stacked = [Value(np.stack([x, 0.5 * x])) for x in parameters.values()]

    def evaluate(*inputs):
        distribution = getattr(distributions, names[0])(
            **dict(zip(parameters, inputs, strict=True))
        )
        sample = distribution.sample((2,))
        return sum(map(tg.sum, compute_results(names, *inputs))), distribution.log_prob(sample)

    def run(*inputs):
        return tg.vmap(evaluate)(*inputs), tg.scan(lambda _, xs: (0.0, evaluate(*xs)), 0.0, inputs)[
            1
        ]

    tg.seed(0)
    eager = run(*stacked)
    tg.seed(0)
    compiled = tg.jit(run)(*stacked)
    for actual, expected in zip(tg.tree_leaves(compiled), tg.tree_leaves(eager), strict=True):
        assert_allclose(actual.numpy(), expected.numpy(), 1e-9)
    totals = [evaluate(*inputs)[0].item() for inputs in zip(*stacked, strict=True)]
    for actual, _ in eager:
        assert_allclose(actual.numpy(), totals, 1e-9)


def test_rsample_is_differentiable_and_sample_is_not():
    loc, factor = Value([1.0, 2.0]), Value([[2.0, 0.0], [1.0, 3.0]])
    distribution = MultivariateNormal(loc, scale_tril=factor)
    assert not distribution.sample().requires_grad
    sample = distribution.rsample()
    sample.sum().backward()
    noise = np.linalg.solve(factor.data, sample.data - loc.data)
    assert_array_equal(loc.grad, [1, 1])
    assert_allclose(factor.grad, np.tril([noise, noise]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("transform", [lambda f: f, tg.jit], ids=["eager", "jit"])
def test_extreme_logits_are_exact(dtype, transform):
    def evaluate(logits):
        binary = Bernoulli(logits=logits)
        classes = Categorical(logits=tg.stack([tg.minimum(-logits, 0), tg.minimum(logits, 0)], -1))
        return [(each.log_prob(1), each.entropy()) for each in (binary, classes)]

    def compute_gradient(logits, family, index):
        return tg.grad(lambda x: evaluate(x)[family][index].sum())(logits)

    logits = np.array([-np.inf, -1e30, -1000, -30, 30, 1000, np.inf], dtype)
    results, gradients = transform(
        lambda x: (evaluate(x), [compute_gradient(x, *index) for index in np.ndindex(2, 2)])
    )(logits)
    for log_probs, entropies in results:
        assert log_probs.dtype == entropies.dtype == dtype
        assert_allclose(log_probs.numpy(), special.log_expit(logits), 1e-6, 1e-12)
        assert_allclose(entropies.numpy(), 0, atol=1e-11)
    assert_allclose(gradients[0], special.expit(-logits), atol=1e-12)
    assert_allclose([gradients[1], gradients[3]], 0, atol=1e-11)
    assert np.isfinite(gradients).all()


def test_probabilities_of_zero_and_one():
    probs = Value([0.0, 1.0])
    for distribution, certain in [(Bernoulli(probs), np.array([0, 1])), (Categorical(probs), 1)]:
        assert np.all(to_numpy(distribution.sample((500,))) == certain)
        assert np.all(distribution.log_prob(certain) == 0) and np.all(distribution.entropy() == 0)
        assert_allclose(distribution.log_prob(1 - certain).numpy(), np.log(2.0**-52))
        results = [distribution.log_prob(0), distribution.entropy()]
        tg.sum([*results, kl_divergence(distribution, distribution)]).backward()
        assert np.isfinite(probs.grad).all()
    assert kl_divergence(Bernoulli([0.5, 0.0]), Bernoulli(0.0)).tolist() == [np.inf, 0]
    assert kl_divergence(Bernoulli(logits=0.0), Bernoulli(logits=-2000.0)) == 1000 - np.log(2)
    assert_allclose(kl_divergence(Categorical([1, 0]), Categorical([1, 1])).item(), np.log(2))


def test_masked_classes_leave_the_other_gradients_exact():
    def compute_loss(logits):
        policy, prior = Categorical(logits=logits), Categorical(logits=logits / 2)
        return policy.entropy() + policy.log_prob(1) + kl_divergence(policy, prior)

    logits = np.array([0.3, -1.0, -np.inf])
    assert_allclose(tg.grad(compute_loss)(logits), [*tg.grad(compute_loss)(logits[:2]), 0])


def test_normal_cdf_and_icdf_match_scipy():
    ours, reference, x = Normal(1, [2, 3]), stats.norm(1, [2, 3]), np.array([[1e-12], [0.7]])
    assert_allclose(ours.cdf(-30 * x).numpy(), reference.cdf(-30 * x))
    assert_allclose(ours.icdf(x).numpy(), reference.ppf(x))


def test_independent_matches_a_diagonal_multivariate_normal():
    loc, scale = np.arange(6.0).reshape(2, 3), np.array([1.0, 2.0, 3.0])
    diagonal = Independent(Normal(loc, scale), 1).expand((4, 2))
    full = MultivariateNormal(loc, np.diag(scale**2)).expand((4, 2))
    assert (diagonal.batch_shape, diagonal.event_shape) == ((4, 2), (3,))
    assert diagonal.rsample((5,)).shape == full.rsample((5,)).shape == (5, 4, 2, 3)
    priors = Independent(Normal(np.zeros(3), 1), 1), MultivariateNormal(np.zeros(3), np.eye(3))
    actual, expected = (
        [each.log_prob(scale), each.entropy(), each.variance, kl_divergence(each, prior)]
        for each, prior in zip((diagonal, full), priors, strict=True)
    )
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a.numpy(), b.numpy(), strict=True)


def test_constant_parameters_adopt_the_dtype_of_values_and_are_copied():
    x, loc = Value(np.float32([1, 2])), np.zeros(2)
    prior = Normal(loc, 1)
    loc += 5
    results = [prior.log_prob(x), kl_divergence(Normal(x, 1), prior), Normal(0, x).sample()]
    assert {result.dtype for result in results} == {np.dtype(np.float32)}
    assert prior.mean.tolist() == [0, 0]


class Model(nn.Module):
    def __init__(self):
        self.covariance, self.logits = nn.Parameter(np.eye(2)), nn.Parameter(np.zeros(2))
        self.noise = MultivariateNormal([0, 0], self.covariance)
        self.choice, self.prior = Categorical(logits=self.logits), Normal(0, 1)

    def forward(self):
        return self.noise.variance + self.choice.probs + self.prior.mean


def test_distribution_follows_updated_leaves_and_constants_are_no_module_state():
    model = pickle.loads(pickle.dumps(Model()))
    compiled = tg.jit(model)
    assert_allclose(compiled().numpy(), [1.5, 1.5])
    model.covariance.data, model.logits.data = 4 * np.eye(2), np.log([1, 3])
    assert_allclose([model().numpy(), compiled().numpy()], [[4.25, 4.75]] * 2)
    assert [name for name, _ in model.named_parameters()] == ["covariance", "logits"]
    assert not [name for name in model.state_dict() if name.startswith("prior")]


def test_registered_formula_applies_to_subclasses():
    class Point(Distribution):
        pass

    class ShiftedNormal(Normal):
        pass

    register_kl(Point, Normal)(lambda p, q: -q.log_prob(0))
    assert_allclose(kl_divergence(Point(), ShiftedNormal(1, 2)).item(), -stats.norm.logpdf(0, 1, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Normal(0, [1, -2]), "scale must be positive, but got -2"),
        (lambda: Normal(np.nan, 1), "loc must be a real number"),
        (lambda: Normal([0, 0], [1, 1, 1]), r"\(2,\) of loc and \(3,\) of scale"),
        (lambda: Normal([0, 0], 1).log_prob([0, 0, 0]), "do not broadcast"),
        (lambda: Normal([0, 0], 1).expand(()), "cannot expand"),
        (lambda: Bernoulli(), "exactly one of probs, logits, but got none"),
        (lambda: Bernoulli(0.5, 0.5), "but got probs and logits"),
        (lambda: Bernoulli(1.5), "between 0 and 1, but got 1.5"),
        (lambda: Bernoulli(0.5).log_prob(0.3), "0 or 1, but got 0.3"),
        (lambda: Categorical(0.5), "last axis of classes"),
        (lambda: Categorical([-1, -1]), "not negative, but got -1"),
        (lambda: Categorical([0, 0]), "sum of probs must be positive"),
        (lambda: Categorical(logits=[-np.inf] * 2), "largest of logits must be finite"),
        (lambda: Categorical([1, 1]).log_prob(0.5), "integer below 2, but got 0.5"),
        (lambda: Categorical([1, 1], validate_args=False).log_prob(-1), "but got -1"),
        (lambda: MultivariateNormal([0, 0], np.eye(3)), r"shapes \(2,\) and \(3, 3\)"),
        (lambda: MultivariateNormal([0, 0], [[1, 0.5], [0, 1]]), "minus its transpose"),
        (lambda: MultivariateNormal([0, 0], Value([[1, 2], [2, 1]])), "positive definite"),
        (lambda: MultivariateNormal([0, 0], scale_tril=np.ones((2, 2))), "above the diagonal"),
        (lambda: MultivariateNormal([0, 0], np.eye(2)).log_prob([1]), "event shape"),
        (lambda: Independent(Normal(0, 1), 1), "between 0 and 0"),
        (lambda: kl_divergence(Categorical([1]), Categorical([1, 1])), "1 classes, but q has 2"),
    ],
)
def test_invalid_argument_raises_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_unavailable_results_raise():
    with pytest.raises(NotImplementedError, match="no differentiable samples"):
        Bernoulli(0.5).rsample()
    with pytest.raises(NotImplementedError, match="no formula for Normal and Bernoulli"):
        kl_divergence(Normal(0, 1), Bernoulli(0.5))


@pytest.mark.parametrize("transform", [tg.jit, tg.vmap], ids=["jit", "vmap"])
def test_transformed_function_validates_each_call(transform):
    compute_entropy = transform(lambda scale: Normal(0, scale).entropy())
    assert_allclose(compute_entropy(np.ones(2)).numpy(), stats.norm.entropy())
    with pytest.raises(ValueError, match="scale must be positive, but got -3"):
        compute_entropy(np.array([1.0, -3.0]))


def test_default_validation_can_be_switched_off(monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)
    Distribution.set_default_validate_args(False)
    assert_allclose(Bernoulli(logits=0.0).log_prob(0.3).item(), np.log(0.5))
    with pytest.raises(ValueError, match="0 or 1"):
        Bernoulli(0.5, validate_args=True).log_prob(0.3)


def test_predict_explains_a_model_that_returns_a_distribution():
    with pytest.raises(TypeError, match=r"type Normal.*model\(x\)\.mean"):
        tg.predict(lambda x: tg.distributions.Normal(x, 1.0), np.ones(3))


@pytest.mark.parametrize("transform", [lambda function: function, tg.jit], ids=["eager", "jit"])
def test_functional_call_replaces_the_parameters_of_a_stored_distribution(transform):
    class Prior(tg.nn.Module):
        def __init__(self):
            self.logits, self.loc = tg.nn.Parameter(np.zeros(2)), tg.nn.Parameter(np.zeros(2))
            self.classes = tg.distributions.Categorical(logits=self.logits)
            self.parts = [tg.distributions.Independent(tg.distributions.Normal(self.loc, 1.0), 1)]

        def forward(self):
            return self.classes.log_prob(0) + self.parts[0].log_prob(np.ones(2))

    model, state = Prior(), {"logits": np.log([1.0, 3.0]), "loc": np.array([3.0, -1.0])}
    gradients = transform(tg.grad(lambda state: tg.functional_call(model, state)))(state)
    np.testing.assert_allclose(tg.Value(gradients["logits"]).numpy(), [0.75, -0.75])
    np.testing.assert_allclose(tg.Value(gradients["loc"]).numpy(), [-2, 2])
    assert list(model.state_dict()) == ["logits", "loc"]
