"""`diagnose` names each injected fault and its layer, and finds nothing in healthy networks."""

from typing import get_args

import numpy as np
import pandas as pd
import pytest

import tinygrad_ml as tg
from tests.diagnostics.networks import DEVELOPMENT, is_applicable, make_case
from tinygrad_ml import nn, optim
from tinygrad_ml.diagnostics.report import Code

X = np.random.default_rng(0).normal(size=(200, 4))
LABELS = (X[:, 0] + X[:, 1] > 0).astype(int)


@pytest.fixture(autouse=True)
def seed_generator():
    tg.seed(0)


def get_findings(model, x=X, y=LABELS, loss=nn.cross_entropy, **options):
    return [(f.code, f.layer) for f in tg.diagnose(model, x, y, loss=loss, **options).findings]


@pytest.mark.parametrize("code", get_args(Code.__value__))
def test_injected_fault_is_named(code):
    for architecture in (each for each in DEVELOPMENT if is_applicable(code, each)):
        case = make_case(architecture, 0, code, epoch_counts=[0])
        findings = case.diagnose().findings
        assert code in {finding.code for finding in findings}, case.description
        assert {finding.layer for finding in findings} <= {None, *dict(case.model.named_modules())}


@pytest.mark.parametrize("epoch_count", [0, 10])
@pytest.mark.parametrize("architecture", DEVELOPMENT)
def test_healthy_network_has_no_finding(architecture, epoch_count):
    report = make_case(architecture, 0, epoch_counts=[epoch_count]).diagnose()
    assert report.findings == []
    assert report


class FunctionalNetwork(nn.Module):
    def __init__(self, activation):
        self.first, self.second, self.head = nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 2)
        self.activation = activation

    def forward(self, x):
        return self.head(self.activation(self.second(self.activation(self.first(x)))))


@pytest.mark.parametrize(
    "activation", [tg.relu, nn.ReLU(), lambda x: x * (x > 0), tg.gelu, lambda x: x * x.sigmoid()]
)
def test_function_or_shared_activation_is_named_after_the_preceding_layer(activation):
    model = FunctionalNetwork(activation)
    model.second.bias.data = -20.0
    assert get_findings(model) == [("dead_units", "second")]


def test_zero_initialised_head_is_healthy_but_all_zero_weights_are_not():
    model = nn.MLP(4, [8, 2], activation="tanh")
    model[2].weight.data = 0.0
    assert get_findings(model) == []
    model[0].weight.data = model[0].bias.data = 0.0
    assert get_findings(model) == [("vanishing_gradient", "0")]


def test_frozen_and_randomly_skipped_layers_are_not_unused():
    model = FunctionalNetwork(tg.tanh)
    model.first.requires_grad_(False)
    model.branch, is_used = nn.Linear(16, 16), iter([False] * 6 + [True] * 6)
    model.activation = lambda x: x + model.branch(x) if next(is_used) else x
    assert get_findings(model) == []


def test_inputs_that_the_model_scales_itself_are_healthy():
    for scaler in (lambda x: x / 255, nn.BatchNorm1d(4)):
        assert get_findings(nn.Sequential(scaler, nn.MLP(4, [16, 2])), X * 255) == []


def test_log_softmax_before_cross_entropy_is_harmless():
    assert get_findings(nn.Sequential(nn.Linear(4, 2), tg.log_softmax)) == []
    assert get_findings(nn.Sequential(nn.Linear(4, 2), tg.softmax)) == [("double_softmax", "1")]


def test_converged_model_with_a_new_optimizer_is_healthy():
    model = nn.MLP(4, [16, 16, 2], activation="tanh")
    optimizer = optim.Adam(model.parameters(), lr=0.03)
    tg.fit(model, X, LABELS, loss=nn.cross_entropy, optimizer=optimizer, epochs=200)
    assert get_findings(model, optimizer=optim.Adam(model.parameters(), lr=0.01)) == []


def test_learning_rate_limit_of_least_squares_is_found():
    model = nn.Linear(4, 1, bias=False)
    limit = 2 / np.linalg.eigvalsh(2 * X.T @ X / len(X)).max()
    for factor, expected in [(0.9, []), (1.3, [("learning_rate_too_high", None)])]:
        optimizer = optim.SGD(model.parameters(), lr=factor * limit)
        assert get_findings(model, X, X.sum(1), nn.mse_loss, optimizer=optimizer) == expected


def test_findings_name_the_column_of_a_data_frame():
    frame = pd.DataFrame(X * [1, 1, 1000, 1], columns=["a", "b", "income", "d"])
    (finding,) = tg.diagnose(nn.Linear(4, 2), frame, LABELS, loss=nn.cross_entropy).findings
    assert finding.message.startswith("Column 'income' of x")
    frame.loc[3, "b"] = np.nan
    (finding,) = tg.diagnose(nn.Linear(4, 2), frame, LABELS, loss=nn.cross_entropy).findings
    assert finding.code == "non_finite"
    assert "row 3, column 1 ('b')" in finding.message


def test_non_finite_loss_is_traced_to_its_operation():
    model = nn.Sequential(nn.Linear(4, 3), tg.log, nn.Linear(3, 2))
    (finding,) = tg.diagnose(model, X, LABELS, loss=nn.cross_entropy).findings
    assert (finding.code, finding.layer) == ("non_finite", "1")
    assert "the result of log" in finding.message


def test_parameter_that_the_optimizer_omits_is_a_note():
    model = nn.MLP(4, [16, 2])
    optimizer = optim.SGD(model[2].parameters())
    report = tg.diagnose(model, X, LABELS, loss=nn.cross_entropy, optimizer=optimizer)
    assert report.findings == []
    assert "does not update 0.weight, 0.bias" in str(report)


def test_fully_detached_model_has_only_unused_parameters():
    model = nn.Sequential(nn.Linear(4, 2), lambda x: x.detach())
    optimizer = optim.SGD(model.parameters())
    assert get_findings(model, optimizer=optimizer) == [("unused_parameter", "0")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": np.tanh}, "model must be an nn.Module"),
        ({"model": nn.Tanh()}, "no parameter"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"y": LABELS[:5]}, "row counts differ"),
        ({"x": X[:0]}, "x is empty"),
        ({"y": ["a"] * 200}, "must hold numbers"),
        ({"optimizer": optim.SGD([tg.Value(1.0)])}, "none of this model's parameters"),
    ],
)
def test_invalid_argument_raises(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        get_findings(**{"model": nn.Linear(4, 2)} | options)


class TwoInputNetwork(nn.Module):
    def __init__(self):
        self.left, self.right = nn.Linear(2, 8), nn.Linear(2, 8)
        self.classes, self.amount = nn.Linear(8, 2), nn.Linear(8, 1)

    def forward(self, left, right):
        hidden = (self.left(left) + self.right(right)).relu()
        return self.classes(hidden), self.amount(hidden)


def compute_joint_loss(outputs, targets):
    return nn.cross_entropy(outputs[0], targets[0]) + nn.mse_loss(outputs[1], targets[1])


@pytest.mark.parametrize("use_keywords", [False, True])
def test_tuples_and_dicts_are_passed_as_in_fit(use_keywords):
    def get_messages(right, lr=0.01):
        model = TwoInputNetwork()
        x = {"right": right, "left": X[:, :2]} if use_keywords else (X[:, :2], right)
        options = {"loss": compute_joint_loss, "optimizer": optim.SGD(model.parameters(), lr=lr)}
        report = tg.diagnose(model, x, (LABELS, X[:, 3]), **options)
        return {finding.code: finding.message for finding in report.findings}

    name = "x['right']" if use_keywords else "x[1]"
    frame = pd.DataFrame({"age": X[:, 2], "income": 1000 * X[:, 3]})
    assert get_messages(X[:, 2:]) == {}
    assert list(get_messages(X[:, 2:], lr=100)) == ["learning_rate_too_high"]
    assert get_messages(frame)["unscaled_input"].startswith(f"Column 'income' of {name} has")
    assert get_messages(np.full((200, 2), np.nan))["non_finite"].startswith(f"{name} has NaN")


def test_an_lstm_takes_its_lengths():
    class LastState(nn.Module):
        def __init__(self):
            self.lstm, self.head = nn.LSTM(1, 8, batch_first=True), nn.Linear(8, 2)

        def forward(self, sequences, lengths):
            return self.head(self.lstm(sequences, lengths=lengths)[1][0][-1])

    assert get_findings(LastState(), (X[..., None], 1 + np.arange(200) % 4)) == []
