"""The report of `diagnose` prints, displays inline and plots."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import tinygrad_ml as tg
from tests.diagnostics.networks import Plain, make_case
from tinygrad_ml import nn


@pytest.mark.parametrize(
    "code", [None, "dead_units", "vanishing_gradient", "non_finite", "learning_rate_too_high"]
)
def test_every_form_names_the_code(code):
    report = make_case(Plain, 1, code, epoch_counts=[0]).diagnose()
    figure = report.plot().figure
    figure.draw_without_rendering()
    plt.close(figure)
    for text in (str(report), report._repr_html_(), figure.get_suptitle()):
        assert (code or "no findings") in text


def test_layer_names_stay_text():
    name = "<b>$a^$"
    model = nn.Sequential(nn.Identity())
    model[0].layers = {name: nn.Linear(2, 1)}
    model.append(lambda x: model[0].layers[name](x).relu())
    model[0].layers[name].bias.data = -10.0
    report = tg.diagnose(model, np.eye(2), np.ones(2), loss=nn.mse_loss)
    assert name in str(report)
    assert name not in report._repr_html_()
    figure = report.plot().figure
    figure.draw_without_rendering()
    plt.close(figure)


def test_table_holds_the_gradient_of_backward():
    case = make_case(Plain, 1, epoch_counts=[0])
    model = nn.Linear(case.x.shape[1], 1)
    report = tg.diagnose(model, case.x, case.x[:, 0], loss=nn.mse_loss)
    nn.mse_loss(model(case.x), case.x[:, 0]).backward()
    assert f"{np.sqrt(np.mean(model.weight.grad**2)):.2e}" in str(report).splitlines()[-1]
