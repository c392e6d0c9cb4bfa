"""Stores the state of a NumPy or Python random generator as an array of JSON text."""

import json
import random
from typing import Any

import numpy as np

_TYPES = (random.Random, np.random.Generator, np.random.RandomState)
_ENCODED_SIZE = 8192  # bytes: a fixed shape, with room for the Mersenne Twister's 625 integers


def is_generator(candidate: Any) -> bool:
    """Return whether `candidate` is a random generator that has a state."""
    return isinstance(candidate, _TYPES) and not isinstance(candidate, random.SystemRandom)


def encode_state(generator: Any) -> np.ndarray[Any, Any]:
    """Return the state of `generator` as a uint8 vector."""
    state: Any
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.getstate()
    text = json.dumps(state, default=np.ndarray.tolist)
    return np.frombuffer(text.encode().ljust(_ENCODED_SIZE), np.uint8).copy()


def restore_state(generator: Any, encoded: np.ndarray[Any, Any]) -> None:
    """Give `generator` the state that `encode_state` returned."""
    state = json.loads(encoded.astype(np.uint8).tobytes())
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        version, words, next_gaussian = state
        generator.setstate((version, tuple(words), next_gaussian))
