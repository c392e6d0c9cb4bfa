"""The perceptron learning rule, as loops that are compiled to machine code."""

import math
import sys

import numpy as np

from tinygrad_ml.compiler.loops.decorator import compile_on_first_call

_MIN_FLOAT = -sys.float_info.max


@compile_on_first_call
def run_passes(
    X: np.ndarray,
    unit_indices: np.ndarray,
    orders: np.ndarray,
    learning_rate: float,
    weights: np.ndarray,
    biases: np.ndarray,
    mistake_counts: np.ndarray,
) -> tuple[int, int]:
    """Update `weights` and `biases` in place, until a pass makes no mistake.

    Args:
        X: Shape (rows, columns).
        unit_indices: For each row, the unit whose target is 1, shape (rows,). Other units have -1.
        orders: The row indices of each pass, shape (passes, rows).
        learning_rate: The factor of each update.
        weights: Shape (units, columns).
        biases: Shape (units,).
        mistake_counts: Receives each pass's number of misclassified rows, shape (passes,).

    Returns:
        The number of passes that ran, and the number of scores that overflowed.
    """
    pass_count, overflow_count, mistake_count = 0, 0, 1
    while pass_count < len(orders) and mistake_count > 0:
        mistake_count = 0
        for row_index in orders[pass_count]:
            row, is_mistake = X[row_index], 0
            for unit in range(len(weights)):
                unit_weights, target = weights[unit], -1.0
                if unit == unit_indices[row_index]:
                    target = 1.0
                margin = target * (_compute_dot_product(unit_weights, row) + biases[unit])
                if margin > 0:
                    continue
                is_mistake, step = 1, learning_rate * target
                for column in range(len(row)):
                    unit_weights[column] += step * row[column]
                biases[unit] += step
                if math.isnan(margin) or margin < _MIN_FLOAT:
                    overflow_count += 1
            mistake_count += is_mistake
        mistake_counts[pass_count] = mistake_count
        pass_count += 1
    return pass_count, overflow_count


def _compute_dot_product(a: np.ndarray, b: np.ndarray) -> float:
    # Two independent sums hide the latency of each addition.
    even_sum, odd_sum, index = 0.0, 0.0, 1
    while index < len(a):
        even_sum += a[index - 1] * b[index - 1]
        odd_sum += a[index] * b[index]
        index += 2
    if index == len(a):
        even_sum += a[index - 1] * b[index - 1]
    return even_sum + odd_sum
