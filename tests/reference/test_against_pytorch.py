"""In float64, eager and compiled code match PyTorch's stored results to 1e-8."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import tinygrad_ml as tg
from tests.reference.cases import CASES, EXPECTED_PATH, TRAINING_CASES, Library, get_state
from tinygrad_ml import Value, nn, optim

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")

EXPECTED_ARRAYS = load_file(EXPECTED_PATH)
EAGER = Library(
    nn=nn,
    functional=nn,
    optim=optim,
    clipping=optim,
    float64=np.float64,
    leaf=Value,
    constant=np.array,
    array=lambda x: x.numpy() if isinstance(x, Value) else np.array(x),
    compile=lambda function: function,
)


def get_expected(case):
    return {
        key.split("/")[1]: array
        for key, array in EXPECTED_ARRAYS.items()
        if key.startswith(f"{case}/")
    }


def assert_results_match(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, 0, 1e-8, err_msg=name, strict=True)


@pytest.mark.parametrize("lib", [EAGER, EAGER._replace(compile=tg.jit)], ids=["eager", "jit"])
@pytest.mark.parametrize("case", CASES)
def test_case(case, lib):
    assert_results_match(CASES[case](lib), get_expected(case))


@pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("case", TRAINING_CASES)
def test_fit(case, jit):
    training, expected = TRAINING_CASES[case], get_expected(case)
    model, loss, optimizer = training.prepare(EAGER)
    history = tg.fit(
        model,
        training.x,
        training.y,
        loss=loss,
        optimizer=optimizer,
        epochs=training.epochs,
        batch_size=training.batch_size,
        shuffle=False,
        jit=jit,
    )
    assert history.compiled == jit
    batch_sizes = [len(x) for x, _ in training.make_batches()]
    expected["losses"] = np.average(expected["losses"], axis=1, weights=batch_sizes)
    assert_results_match({"losses": np.array(history.loss)} | get_state(EAGER, model), expected)
