"""Random generators from a `random_state`. None means fresh entropy, never NumPy's global state."""

from typing import Any

import numpy as np


def make_generator(random_state: Any) -> np.random.Generator:
    """Return a Generator for None, an int, a Generator or a RandomState."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**63, dtype=np.int64)
    return np.random.default_rng(random_state)


def draw_seed(random_state: Any) -> int:
    """Return a 32-bit integer seed for scikit-learn's splitters."""
    return int(make_generator(random_state).integers(2**32))
