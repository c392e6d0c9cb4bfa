"""The results and gradients of distributions equal PyTorch's. Run with `make test-pytorch`."""

import numpy as np
import pytest
import torch

import tinygrad_ml as tg
from tests.distributions.cases import PARAMETER_NAMES, draw_parameters

PROPERTIES = "mean mode variance stddev loc scale probs logits"
PROPERTIES += " covariance_matrix precision_matrix scale_tril"


def list_results(library, convert, class_name, parameter_sets, outcomes, event_ndim):
    p, q = (getattr(library, class_name)(**parameters) for parameters in parameter_sets)
    results = [getattr(p, name) for name in PROPERTIES.split() if hasattr(p, name)]
    results += [p.log_prob(convert(outcomes)), p.entropy(), p.perplexity()]
    results.append(library.kl_divergence(p.expand((2, 3)), q.expand((2, 3))))
    p, q = (library.Independent(each.expand((2, 3)), event_ndim) for each in (p, q))
    return [*results, p.log_prob(convert(outcomes)), p.entropy(), library.kl_divergence(p, q)]


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("names", PARAMETER_NAMES, ids="-".join)
def test_results_and_gradients(names, seed):
    rng = np.random.default_rng(seed)
    arrays = [draw_parameters(rng, *names) for _ in range(2)]
    values = tg.tree_map(tg.Value, arrays)
    tensors = tg.tree_map(lambda x: torch.tensor(x, requires_grad=True), arrays)
    tg.seed(seed)
    sampler = getattr(tg.distributions, names[0])(**arrays[0]).expand((2, 3))
    arguments = np.asarray(sampler.sample((2,))), int(rng.integers(3))
    ours = list_results(tg.distributions, np.asarray, names[0], values, *arguments)
    theirs = list_results(torch.distributions, torch.tensor, names[0], tensors, *arguments)

    for actual, expected in zip(ours, theirs, strict=True):
        data = actual.numpy() if isinstance(actual, tg.Value) else actual
        np.testing.assert_allclose(data, expected.detach().numpy(), 1e-8, 1e-10, strict=True)
        if expected.requires_grad:
            cotangent = rng.normal(size=actual.shape)
            actual.backward(cotangent)
            expected.backward(torch.tensor(cotangent), retain_graph=True)
    for parameters, references in zip(values, tensors, strict=True):
        for name, value in parameters.items():
            expected = references[name].grad.numpy()
            if name == "scale_tril":
                expected = np.tril(expected)
            elif name.endswith("matrix"):  # only the symmetric part is a valid direction
                expected = (expected + expected.mT) / 2
            np.testing.assert_allclose(value.grad, expected, 1e-7, 1e-8)


@pytest.mark.parametrize("class_name", ["Bernoulli", "Categorical"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_probabilities_of_zero_and_one(class_name, dtype):
    probs, outcomes = np.array([0, 1], dtype), np.array([[0], [1]], dtype)
    ours = getattr(tg.distributions, class_name)(probs)
    theirs = getattr(torch.distributions, class_name)(torch.tensor(probs))
    for actual, expected in [
        (ours.logits, theirs.logits),
        (ours.entropy(), theirs.entropy()),
        (ours.log_prob(outcomes), theirs.log_prob(torch.tensor(outcomes))),
    ]:
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), 1e-6, 1e-6, strict=True)
