"""The base class of MLPClassifier and MLPRegressor: preprocessing, initialisation and training."""

import copy
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from tinygrad_ml import nn, optim, training
from tinygrad_ml.engine import random
from tinygrad_ml.engine.core.operands import as_read_only
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.value import Value
from tinygrad_ml.estimators import _solvers
from tinygrad_ml.estimators._convergence import ConvergenceMonitor
from tinygrad_ml.estimators._parameters import NetworkParameters
from tinygrad_ml.estimators._preprocessing import TablePreprocessor
from tinygrad_ml.estimators._sampling import make_stream_seed, split_validation_indices
from tinygrad_ml.estimators._table import as_table, describe_columns, read_table
from tinygrad_ml.estimators._validation import read_numeric_table, rollback_on_error
from tinygrad_ml.stats.splitting import find_row_groups
from tinygrad_ml.training.examples import Examples, validate_examples, validate_sample_weight
from tinygrad_ml.training.steps import Loss, make_loss_function

_BATCH_SIZE = 200
_INPUT_DTYPES = [np.float64, np.float32]
_MAX_EAGER_BATCH_COUNT = 50
_MAX_DENSE_CELL_COUNT = 10**9
_OPTIMIZER_PARAMETERS = (
    *("solver", "learning_rate", "learning_rate_init", "momentum", "nesterovs_momentum"),
    *("beta_1", "beta_2", "epsilon"),
)


class NetworkEstimator(NetworkParameters):
    """Subclasses define the targets, the loss and the score."""

    preprocessor_: TablePreprocessor | None

    def _encode_targets(
        self, X: Any, y: Any, weights: Any, is_first_fit: bool
    ) -> tuple[np.ndarray, Any]:
        """Return the numeric targets and the row weights. The first fit sets `n_outputs_`."""
        raise NotImplementedError

    def _get_row_loss(self) -> Callable[[Value, Array], Value]:
        raise NotImplementedError

    def _score_outputs(self, outputs: np.ndarray, targets: np.ndarray, weights: Any) -> float:
        raise NotImplementedError

    def _get_strata(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets), int)

    @property
    def coefs_(self) -> list[np.ndarray]:
        """Each layer's weights, of shape (inputs, outputs), in the data's own units."""
        return [as_read_only(weights) for weights, _ in self._get_layer_weights()]

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """Each layer's biases, in the data's own units."""
        return [as_read_only(biases) for _, biases in self._get_layer_weights()]

    def _get_layer_weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        states = [layer.state_dict() for layer in _solvers.get_linear_layers(self.network_)]
        layers = [(state["weight"].T, state["bias"]) for state in states]
        if self.preprocessor_ is not None:
            layers[0] = self.preprocessor_.unscale_first_layer(*layers[0])
        return layers

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train until the loss stops decreasing, or for `max_iter` epochs.

        Args:
            X: Data frame, array, sparse matrix or list of rows, shape (rows, columns).
            y: Labels or targets, shape (rows,) or (rows, outputs).
            sample_weight: Non-negative weights, shape (rows,).

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a parameter, a column, a target or a weight is invalid.
            FloatingPointError: If the loss is not finite. No error changes the estimator.
        """
        is_first_fit = not (self.warm_start and hasattr(self, "network_"))
        return self._train(X, y, sample_weight, self._encode_targets, is_first_fit, one_epoch=False)

    def _train_one_epoch(
        self, X: Any, y: Any, weights: Any, encode_targets: Callable[..., Any]
    ) -> Self:
        self._check_parameter("early_stopping", not self.early_stopping, "False for partial_fit")
        return self._train(
            X, y, weights, encode_targets, not hasattr(self, "network_"), one_epoch=True
        )

    @rollback_on_error
    def _train(
        self,
        X: Any,
        y: Any,
        weights: Any,
        encode_targets: Callable[..., Any],
        is_first_fit: bool,
        one_epoch: bool,
    ) -> Self:
        self._validate_parameters()
        table = _as_dense_table(X)
        if weights is not None:
            weights = np.full(len(table), weights) if np.isscalar(weights) else weights
            weights = validate_sample_weight(weights, len(table))
        X = self._fit_inputs(table, is_first_fit, weights)
        targets, weights = encode_targets(X, y, weights, is_first_fit)
        if is_first_fit:
            self._initialize_network(X, is_single_batch=not one_epoch and len(X) <= _BATCH_SIZE)
        else:
            self._copy_training_state()
            self._widen_first_layer(X.shape[1])
        dtype = self.network_[0].weight.dtype
        targets = targets.astype(dtype, copy=False) if targets.dtype.kind == "f" else targets
        with np.errstate(over="ignore"):  # an overflow raises its own error
            examples = validate_examples(np.asarray(X, dtype, order="C"), targets, weights)
        # Weights count as repeated rows, which reduce the penalty's relative weight.
        alpha = self.alpha if weights is None else self.alpha / weights.mean()
        loss = _solvers.add_l2_penalty(self._get_row_loss(), self.network_, alpha)

        with random.use_private_stream(*self._random_state):
            if self.solver == "lbfgs":
                converged = self._run_lbfgs(examples, loss)
            else:
                converged = self._run_gradient_descent(examples, loss, one_epoch, table)
            self._random_state: tuple[int, ...] = random.get_state()
        if not (converged or one_epoch):
            warnings.warn(
                f"{type(self).__name__} stopped after {self.n_iter_} iterations and has not "
                "converged yet. Raise max_iter or learning_rate_init.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return self

    def _fit_inputs(self, table: Any, is_first_fit: bool, weights: Any) -> np.ndarray:
        """Return the network's inputs for training rows, and update the preprocessor."""
        if is_first_fit:
            self.preprocessor_ = None
            if self.preprocess:
                columns = describe_columns(self, read_table(self, table, reset=True))
                self.preprocessor_ = TablePreprocessor(columns)
                return self.preprocessor_.fit_transform(table, weights)
        if self.preprocessor_ is None:
            return read_numeric_table(self, table, reset=is_first_fit, dtype=_INPUT_DTYPES)
        table = read_table(self, table, reset=False)
        self.preprocessor_, inputs = self.preprocessor_.extend(table, weights)
        return inputs

    def _make_inputs(self, table: Any) -> np.ndarray:
        if self.preprocessor_ is None:
            return read_numeric_table(self, table, reset=False, dtype=_INPUT_DTYPES)
        return self.preprocessor_.transform(read_table(self, table, reset=False))

    def _initialize_network(self, X: np.ndarray, is_single_batch: bool) -> None:
        """Create the network, in float64 where float32 gains little: a single batch, or L-BFGS."""
        dtype = self.dtype
        if isinstance(dtype, str) and dtype == "auto":
            dtype = np.float64 if is_single_batch or self.solver == "lbfgs" else np.float32
        activation: Any = "sigmoid" if self.activation == "logistic" else self.activation
        widths = [*self._get_hidden_widths(), self.n_outputs_]
        with random.use_private_stream(make_stream_seed(self.random_state)):
            self.network_ = nn.MLP(
                X.shape[1], widths, activation=activation, dropout=self.dropout, dtype=dtype
            )
            gain = 2 if activation == "sigmoid" else 6  # Glorot, as in scikit-learn
            for layer in _solvers.get_linear_layers(self.network_):
                bound = math.sqrt(gain / (layer.in_features + layer.out_features))
                for parameter in layer.parameters():
                    nn.init.uniform_(parameter, -bound, bound)
            self._random_state = random.get_state()
        self._built_with = self._get_architecture()
        self._optimizers: dict[tuple[Any, ...], optim.Optimizer] = {}
        self.n_layers_, self.loss_curve_, self.t_ = len(widths) + 1, [], 0

    def _copy_training_state(self) -> None:
        """Copy the state that training mutates, so that a failed call can be rolled back."""
        for name, current in self._get_architecture().items():
            initial = self._built_with[name]
            self._check_parameter(name, current == initial, f"{initial!r} to continue training")
        self.network_, self._optimizers = copy.deepcopy((self.network_, self._optimizers))
        self.loss_curve_ = list(self.loss_curve_)

    def _widen_first_layer(self, input_count: int) -> None:
        """Add zero weights for the inputs of new categories, which restarts the optimiser."""
        layer = self.network_[0]
        if added_count := input_count - layer.in_features:
            layer.weight = nn.Parameter(np.pad(layer.weight.data, ((0, 0), (0, added_count))))
            layer.in_features = input_count
            learning_rate = self._get_optimizer().lr  # which a schedule may have lowered
            self._optimizers = {}
            self._get_optimizer().lr = learning_rate

    def _get_optimizer(self) -> optim.Optimizer:
        """Return the previous call's optimiser, or a new one if its parameters have changed."""
        parameter_values = tuple(getattr(self, name) for name in _OPTIMIZER_PARAMETERS)
        if parameter_values not in self._optimizers:
            self._optimizers = {parameter_values: _solvers.create_optimizer(self)}
        return self._optimizers[parameter_values]

    def _run_gradient_descent(
        self, examples: Examples, loss: Loss, one_epoch: bool, table: Any
    ) -> bool:
        arrays, validation_score = examples.arrays, None
        if self.early_stopping:
            strata, seed = self._get_strata(arrays[1]), self._random_state[0]
            training_indices, validation_indices = split_validation_indices(
                strata, self.validation_fraction, seed, find_row_groups(table)
            )
            validation_score = partial(
                self._score_rows, *(array[validation_indices] for array in arrays)
            )
            arrays = tuple(array[training_indices] for array in arrays)
        optimizer = self._get_optimizer()
        monitor = ConvergenceMonitor(self, optimizer, len(arrays[0]), validation_score)
        self.validation_scores_ = [] if self.early_stopping else None
        if self.batch_size != "auto":
            batch_size = self.batch_size
        else:
            batch_size, arrays = _solvers.pad_to_equal_batches(arrays, _BATCH_SIZE)
        x, targets, *weights = arrays

        history = training.fit(
            self.network_,
            x,
            targets,
            loss=loss,
            optimizer=optimizer,
            epochs=1 if one_epoch else self.max_iter,
            batch_size=batch_size,
            shuffle=self.shuffle,
            sample_weight=weights[0] if weights else None,
            callbacks=[monitor],
            progress=False,
            jit=not one_epoch or len(x) > _MAX_EAGER_BATCH_COUNT * batch_size,
        )
        if monitor.best_weights is not None:
            self.network_.load_state_dict(monitor.best_weights)
        self.n_iter_, self.loss_ = history.epochs, history.loss[-1]
        self.best_loss_ = None if self.early_stopping else min(self.loss_curve_)
        self.best_validation_score_ = monitor.best_score if self.early_stopping else None
        return monitor.converged

    def _run_lbfgs(self, examples: Examples, loss: Loss) -> bool:
        objective = partial(
            make_loss_function(self.network_, loss, examples.is_weighted), *examples.arrays
        )
        max_iteration_count = min(self.max_iter, self.max_fun)
        losses: list[float] = []

        def has_plateaued(latest_loss: float) -> bool:
            """Test an absolute decrease: on separable data the relative one never gets small."""
            losses.append(latest_loss)
            window_size = self.n_iter_no_change
            return (
                len(losses) > window_size and losses[-1 - int(window_size)] - latest_loss < self.tol
            )

        parameters = self.network_.parameters()
        result = optim.minimize(
            objective, parameters, max_iter=max_iteration_count, callback=has_plateaued
        )
        self.n_iter_, self.loss_ = result.iterations, result.loss
        self.network_.eval()
        # A relu network often stalls at a kink, where more iterations would not help.
        return result.converged or result.iterations < max_iteration_count

    def _score_rows(self, x: np.ndarray, targets: np.ndarray, weights: Any = None) -> float:
        return float(self._score_outputs(training.predict(self.network_, x), targets, weights))

    def _compute_outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        outputs = training.predict(self.network_, self._make_inputs(_as_dense_table(X)))
        overflowed = ~np.isfinite(outputs).all(axis=1)
        if overflowed.any():
            raise ValueError(f"Row {overflowed.argmax()} of X holds numbers too large to predict.")
        return outputs.astype(np.float64, copy=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = tags.input_tags.string = bool(self.preprocess)
        return tags


def _as_dense_table(X: Any) -> Any:
    if not sparse.issparse(X):
        return as_table(X)
    if math.prod(X.shape) > _MAX_DENSE_CELL_COUNT:
        raise ValueError(
            f"X is a sparse matrix of shape {X.shape}, and networks take dense rows, of at most "
            f"{_MAX_DENSE_CELL_COUNT:,} cells in all. Reduce it with TruncatedSVD, or use "
            "partial_fit."
        )
    return as_table(X.toarray())
