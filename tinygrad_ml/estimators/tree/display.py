"""A tree as text."""

from typing import Any

import numpy as np

from tinygrad_ml.estimators._table import Column
from tinygrad_ml.estimators._times import format_seconds
from tinygrad_ml.estimators.tree.nodes import LEAF, Tree


class TreeFormatter:
    """Formats the conditions, predictions and errors of a fitted tree."""

    def __init__(
        self,
        tree: Tree,
        error_bounds: np.ndarray,
        columns: list[Column],
        classes: np.ndarray,
        feature_names: Any,
        class_names: Any,
    ) -> None:
        self.tree = tree
        self.error_bounds = error_bounds
        self.columns = columns
        column_names = [column.name for column in columns]
        self.feature_names = _resolve_names("feature_names", feature_names, column_names)
        self.class_names = _resolve_names("class_names", class_names, classes.tolist())

    def format_rules(self) -> str:
        """Return a line for each leaf, from left to right."""
        lines = []
        # A later split of a column on the same side is tighter, so it replaces the earlier one.
        stack: list[tuple[int, dict[tuple[int, int], str]]] = [(0, {})]
        while stack:
            node, conditions = stack.pop()
            column = self.tree.column[node]
            if column == LEAF:
                premise = f"if {' and '.join(conditions.values())} then" if conditions else "always"
                statistics = f"{self.format_errors(node)}, {self.format_error_bound(node)}"
                lines.append(f"{premise} {self.format_prediction(node)}  ({statistics})")
            for child in reversed(self.tree.get_children(node)):
                condition = f"{self.feature_names[column]} {self.format_branch(child)}"
                stack.append((child, conditions | {(column, self.tree.branch[child]): condition}))
        return "\n".join(lines)

    def format_branch(self, node: int) -> str:
        """Return the outcome of the parent's split that leads to `node`, such as "<= 2.5"."""
        parent, branch = self.tree.parent[node], self.tree.branch[node]
        column, threshold = self.columns[self.tree.column[parent]], self.tree.threshold[parent]
        if column.categories is not None:
            return f"= {column.categories[branch]}"
        value = format_seconds(threshold, column.times) if column.times else f"{threshold:.15g}"
        return f"{'>' if branch else '<='} {value}"

    def format_prediction(self, node: int) -> str:
        return self.class_names[self.tree.counts[node].argmax()]

    def format_errors(self, node: int) -> str:
        errors, total = self.tree.error_weight[node], self.tree.total_weight[node]
        return f"{_format_weight(errors)} of {_format_weight(total)} wrong"

    def format_error_bound(self, node: int) -> str:
        bound = self.error_bounds[node]
        return (
            f"error at most {bound:.1%}" if bound >= 0.001 else f"error at most {100 * bound:.2g}%"
        )


def _format_weight(weight: float) -> str:
    return f"{weight:,.2f}".rstrip("0").rstrip(".")


def _resolve_names(parameter: str, names: Any, defaults: list[Any]) -> list[str]:
    if names is not None and len(names) != len(defaults):
        raise ValueError(f"{parameter} has {len(names)} names, but the tree needs {len(defaults)}.")
    return [str(name) for name in (defaults if names is None else names)]
