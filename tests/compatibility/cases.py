"""Objects that users pickle, each with a function that computes its observable results.

Only names from the user docs appear here, so the cases do not depend on the source's layout.
"""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import tinygrad_ml as tg
from tinygrad_ml import estimators, nn, optim, stats

FIXTURE_DIRECTORY = Path(__file__).parent / "files"

ROW_COUNT = 90
_ROW_INDEX = np.arange(ROW_COUNT)
# Closed forms, because NumPy may change the streams of its generators.
X = np.sin(np.outer(_ROW_INDEX + 1, [0.7, 1.3, 2.9, 4.1]))
TARGETS = X[:, 0] - 2 * X[:, 1] * X[:, 2]
CLASS_INDICES = np.digitize(X[:, 0] + 0.5 * X[:, 1], [-0.4, 0.4])
LABELS = np.array(["low", "middle", "high"])[CLASS_INDICES]
NUMERIC_FRAME = pd.DataFrame(X, columns=list("abcd"))
MIXED_FRAME = pd.DataFrame(
    {
        "number": np.where(_ROW_INDEX % 11 == 0, np.nan, X[:, 1]),
        "text": np.where(_ROW_INDEX % 13 == 0, None, np.array(["S", "M", "L"])[CLASS_INDICES]),
        "rooms": np.array(["1", "2", "3", "4+"])[_ROW_INDEX % 4],
        "category": pd.Categorical(np.array(["north", "south"])[_ROW_INDEX % 2]),
        "flag": X[:, 0] > 0,
        "date": pd.Timestamp("2021-01-01") + pd.to_timedelta(np.round(99 * X[:, 0]), "D"),
        "duration": pd.to_timedelta(_ROW_INDEX % 7, "h"),
        "code": _ROW_INDEX % 3,
        "decimal_text": np.where(_ROW_INDEX % 9 == 0, "?", X[:, 2].round(2).astype(str)),
    }
)
# Text that release 0.1.0 fitted as categories without a declaration.
PRICE_FRAME = pd.DataFrame(
    {
        "price": np.array(["$1,200", "$2,400", "$3,600"])[CLASS_INDICES],
        "day": [f"2021-03-{1 + index % 5:02}" for index in _ROW_INDEX],
    }
)
IMAGES = np.sin(np.arange(6 * 36.0)).reshape(6, 1, 6, 6).astype(np.float32)
TOKENS = np.arange(12).reshape(3, 4) % 5


def fit_estimator(estimator, x, y):
    with warnings.catch_warnings(action="ignore"):  # few iterations keep the files small
        return estimator.fit(x, y)


def evaluate_estimator(x, estimator):
    method_names = ("predict", "predict_proba", "decision_function", "transform")
    results = [getattr(estimator, name)(x) for name in method_names if hasattr(estimator, name)]
    if hasattr(estimator, "rules"):
        results += [estimator.rules(), estimator.feature_importances_]
    return [*results, *getattr(estimator, "coefs_", [])]


def resume_estimator(x, y, estimator):
    results = evaluate_estimator(x, estimator)
    fit_estimator(estimator, x, y)
    return [*results, *evaluate_estimator(x, estimator), estimator.loss_curve_]


def make_estimator_case(estimator, x, y):
    is_resumable = getattr(estimator, "warm_start", False)
    evaluate = partial(resume_estimator, x, y) if is_resumable else partial(evaluate_estimator, x)
    return partial(fit_estimator, estimator, x, y), evaluate


def make_partial_fit_estimator():
    estimator = estimators.MLPClassifier((5,), random_state=0)
    return estimator.partial_fit(X, LABELS, classes=np.unique(LABELS))


def make_values():
    scalar, matrix = tg.Value(2.5, label="w"), tg.Value(X[:2].astype(np.float32))
    result = (scalar * matrix).tanh().sum()
    result.backward()
    return [scalar, matrix, result, tg.Value([1.0], requires_grad=False), nn.Parameter(X[0])]


def evaluate_values(values):
    return [
        field
        for value in values
        for field in (value.data, value.grad, str(value.label), value.requires_grad)
    ] + [(values[0] * values[1]).data]


def make_convolutional_network():
    model = nn.Sequential(
        *(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.AvgPool2d(2, 1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, 4), nn.BatchNorm1d(4)),
        *(nn.GELU(), nn.LeakyReLU(0.1), nn.Softplus(), nn.Identity(), nn.Tanh(), nn.Sigmoid()),
        tg.exp,
    )
    model(IMAGES)
    return model


def evaluate_module(x, model):
    return [tg.predict(model, x), *model.state_dict().values(), list(model.state_dict())]


def make_training_state(optimizer_class, schedule_class, **optimizer_arguments):
    model = nn.MLP(4, [5, 3], activation="tanh")
    optimizer = optimizer_class(model.parameters(), lr=0.02, **optimizer_arguments)
    schedule = schedule_class(optimizer)
    history = tg.fit(
        model,
        X,
        CLASS_INDICES,
        loss=nn.cross_entropy,
        optimizer=optimizer,
        epochs=3,
        validation=0.2,
    )
    return model, optimizer, schedule, history


def resume_training(state):
    model, optimizer, schedule, history = state
    for _ in range(3):
        optimizer.zero_grad()
        nn.cross_entropy(model(X), CLASS_INDICES).backward()
        optimizer.step()
        schedule.step()
    tg.fit(model, X, CLASS_INDICES, loss=nn.cross_entropy, optimizer=optimizer, shuffle=False)
    return [tg.predict(model, X), optimizer.lr, history.loss, history.val_loss]


def make_optimizer_case(optimizer_class, schedule_class, **optimizer_arguments):
    build = partial(make_training_state, optimizer_class, schedule_class, **optimizer_arguments)
    return build, resume_training


def make_compiled_module():
    compiled = tg.jit(nn.MLP(4, [3, 2]))
    with tg.no_grad():
        compiled(X)
    return compiled


def evaluate_compiled_module(compiled):
    with tg.no_grad():
        return [compiled(X).data]


def make_layer_history():
    model = nn.MLP(4, [5, 3])
    return tg.fit(model, X, CLASS_INDICES, loss=nn.cross_entropy, epochs=2, record_layers=True)


def make_statistics():
    point = tg.Value([0.0, 1.0])
    return [
        stats.error_interval(12, 40),
        stats.mcnemar(CLASS_INDICES, CLASS_INDICES[::-1], np.roll(CLASS_INDICES, 9)),
        tg.minimize(lambda: ((point - 2.0) ** 2).sum(), [point]),
    ]


def evaluate_statistics(results):
    interval, comparison, minimum = results
    return [interval.estimate, interval.low, interval.high, comparison.p_value, minimum.loss]


def make_reports():
    x = tg.Value(2.0, label="x")
    return tg.gradcheck(lambda x: x * x.detach(), 3.0), tg.draw(x * x)


def evaluate_reports(reports):
    report, drawing = reports
    (curve, _) = report.plot(Figure().subplots()).lines
    row = repr(report).splitlines()[3].split()
    return [bool(report), report.culprit, row, curve.get_xdata(), drawing.graph.source]


def make_distributions():
    covariance, distributions = np.cov(X.T), tg.distributions
    return [
        distributions.Independent(distributions.Normal(tg.Value(X[0]), 2.0), 1),
        distributions.Bernoulli(logits=X[0]),
        distributions.Categorical(logits=tg.Value(X[0])),
        distributions.Categorical(probs=abs(X[0])),
        distributions.MultivariateNormal(X[0], tg.Value(covariance)),
        distributions.MultivariateNormal(X[0], precision_matrix=covariance),
        distributions.MultivariateNormal(X[0], scale_tril=np.tril(covariance)),
    ]


def make_recurrent_state():
    layers = nn.ModuleList([nn.LSTM(4, 2, bidirectional=True), nn.GRU(4, 2), nn.RNN(4, 2)])
    groups = [{"params": layer.parameters()} for layer in layers]
    optimizers = optim.Adagrad(groups[:2]), optim.Adadelta(groups[2:])
    schedules = optim.LinearLR(optimizers[0]), optim.MultiStepLR(optimizers[1], [1])
    state = layers, optimizers, schedules, optimizers[0].param_groups
    resume_recurrent_training(state)
    return state


def resume_recurrent_training(state):
    layers, optimizers, schedules, groups = state
    layers.zero_grad()
    sum(layer(X[:3])[0].sum() for layer in layers).backward()
    for each in (*optimizers, *schedules):
        each.step()
    return [*[layer(X[:3])[0].data for layer in layers], groups[1]["lr"]]


def make_diagnosis():
    model = nn.MLP(4, [5, 3])
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    return tg.diagnose(model, 100 * X, CLASS_INDICES, loss=nn.cross_entropy, optimizer=optimizer)


_Classifier = partial(estimators.MLPClassifier, (6,), max_iter=8, random_state=0)
_Regressor = partial(estimators.MLPRegressor, (6,), max_iter=8, random_state=0)

# name: (function that builds the object, function from the object to a list of results)
CASES = {
    "bayes_shared": make_estimator_case(estimators.GaussianBayes(), NUMERIC_FRAME, LABELS),
    "bayes_per_class": make_estimator_case(estimators.GaussianBayes("per-class"), X, LABELS),
    "mean_separation": make_estimator_case(estimators.MeanSeparation(), X, CLASS_INDICES > 0),
    "fisher": make_estimator_case(estimators.FisherDiscriminant(), NUMERIC_FRAME, LABELS),
    "perceptron": make_estimator_case(estimators.Perceptron(max_iter=5), X, LABELS),
    "tree_array": make_estimator_case(estimators.DecisionTree(), X, CLASS_INDICES),
    "tree_frame": make_estimator_case(
        estimators.DecisionTree(None, categorical_features=["code"]),
        MIXED_FRAME,
        np.char.add(LABELS, np.array(["_a", "_b", "_c"])[_ROW_INDEX % 3]),
    ),
    "tree_integer_names": make_estimator_case(estimators.DecisionTree(), pd.DataFrame(X), LABELS),
    "tree_prices": make_estimator_case(
        estimators.DecisionTree(categorical_features=[0, 1]), PRICE_FRAME, LABELS
    ),
    "classifier_frame": make_estimator_case(
        _Classifier(categorical_features=["code"], warm_start=True), MIXED_FRAME, LABELS
    ),
    "classifier_prices": make_estimator_case(
        _Classifier(categorical_features=[0, 1]), PRICE_FRAME, LABELS
    ),
    "classifier_early_stopping": make_estimator_case(
        _Classifier(early_stopping=True, dropout=0.1, class_weight="balanced", warm_start=True),
        X,
        LABELS,
    ),
    "classifier_lbfgs": make_estimator_case(_Classifier(solver="lbfgs"), X, CLASS_INDICES > 0),
    "classifier_partial_fit": (make_partial_fit_estimator, partial(evaluate_estimator, X)),
    "regressor_frame": make_estimator_case(_Regressor(), MIXED_FRAME, TARGETS),
    "regressor_sgd": make_estimator_case(
        _Regressor(solver="sgd", learning_rate="invscaling", preprocess=False, warm_start=True),
        X,
        TARGETS,
    ),
    "values": (make_values, evaluate_values),
    "convolutional_network": (make_convolutional_network, partial(evaluate_module, IMAGES)),
    "embedding_network": (
        lambda: nn.Sequential(nn.Embedding(5, 3, padding_idx=1), nn.LayerNorm(3), nn.Perceptron(3)),
        partial(evaluate_module, TOKENS),
    ),
    "scalar_network": (
        lambda: nn.scalar.MLP(4, [3, 1], activation=tg.tanh),
        lambda model: [model(list(X[0])).data, list(model.state_dict())],
    ),
    "sgd": make_optimizer_case(
        optim.SGD, partial(optim.StepLR, step_size=2), momentum=0.9, nesterov=True
    ),
    "adam": make_optimizer_case(optim.Adam, partial(optim.CosineAnnealingLR, T_max=20)),
    "adamw": make_optimizer_case(optim.AdamW, partial(optim.ExponentialLR, gamma=0.9)),
    "rmsprop": make_optimizer_case(optim.RMSprop, partial(optim.ExponentialLR, gamma=0.8)),
    "compiled_module": (make_compiled_module, evaluate_compiled_module),
    "layer_history": (make_layer_history, lambda history: [*history.layers.gradient_rms.values()]),
    "statistics": (make_statistics, evaluate_statistics),
    "reports": (make_reports, evaluate_reports),
    "distributions": (make_distributions, lambda items: [x.entropy().data for x in items]),
    "recurrent": (make_recurrent_state, resume_recurrent_training),
    "diagnosis": (make_diagnosis, lambda report: [[x.code for x in report.findings], bool(report)]),
}
