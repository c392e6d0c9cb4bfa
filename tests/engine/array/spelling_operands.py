"""Operands for the expressions in `torch_spellings.py`."""

import numpy as np

import tinygrad_ml as tg


def convert_array(array):
    return tg.Value(array) if array.dtype.kind == "f" else array


def evaluate_expression(expression, convert=convert_array, **overrides):
    rng = np.random.default_rng(0)
    x, y, z = rng.uniform(0.1, 0.9, (3, 4, 4))
    matrix = x @ x.T + np.eye(4)
    arrays = {
        **{"x": x, "y": y, "z": z, "v": z[0], "batch": np.stack([y, z]), "mask": x > y},
        **{"matrix": matrix, "factor": np.linalg.cholesky(matrix), "edges": np.sort(z[1])},
        **{"index": np.argsort(z), "indices": np.array([2, 0, 3, 1])},
    }
    constants = {
        **{"axis": 1, "axes": (1, 0), "shape": (2, 8), "sizes": (2, 2), "start": 1, "n": 2},
        **{"c": 0.3, "p": 1, "low": 0.3, "high": 0.6, "mean": 1.0, "std": 2.0},
        **{"data": np.array([1.0, 2.0]), "device": "cpu", "dtype": np.float32},
    }
    operands = {name: convert(array) for name, array in arrays.items()}
    return eval(expression, {"np": np, "tg": tg, **operands, **constants, **overrides})
