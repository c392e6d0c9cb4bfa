"""The estimators' seeds and splits, which never use a global random state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state

from tinygrad_ml.stats._seeds import draw_seed
from tinygrad_ml.stats.splitting import split_holdout


def make_stream_seed(random_state: Any) -> int:
    """Return a 63-bit seed. For None, scikit-learn would draw from NumPy's global state."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return draw_seed(random_state)
    return int(check_random_state(random_state).randint(2**63, dtype=np.int64))


def split_validation_indices(
    labels: np.ndarray, fraction: float, random_state: Any, group_ids: np.ndarray | None = None
) -> Sequence[np.ndarray]:
    """Return training and validation row indices, stratified if each class has enough rows.

    Rows with equal `group_ids` stay on one side.
    """
    if group_ids is not None:
        return split_holdout(labels, group_ids, fraction, draw_seed(random_state))
    sizes = np.bincount(labels)
    can_stratify = sizes.min() >= 2 and min(fraction, 1 - fraction) * len(labels) >= len(sizes)
    return train_test_split(
        np.arange(len(labels)),
        test_size=fraction,
        stratify=labels if can_stratify else None,
        random_state=draw_seed(random_state),
    )
