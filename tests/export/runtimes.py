"""Checks exported files and runs them.

They run in ONNX Runtime if ONNXRUNTIME_PYTHON names a Python that has it, as in
`make test-onnxruntime`, and otherwise in the reference evaluator of `onnx`.
"""

import os
import pickle
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import tinygrad_ml as tg
from tinygrad_ml.engine.core.modes import evaluation_mode
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.utils.trees import get_leaves

ONNXRUNTIME_PYTHON = os.environ.get("ONNXRUNTIME_PYTHON")
BATCH_SIZES = (1, 2, 3, 8, 37) if ONNXRUNTIME_PYTHON else (1, 9)


@cache
def start_worker():
    command = [ONNXRUNTIME_PYTHON, "-I", Path(__file__).with_name("onnxruntime_worker.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


class ExportedFile:
    def __init__(self, path):
        self.content = Path(path).read_bytes()
        self.model = onnx.load_from_string(self.content)
        onnx.checker.check_model(self.model, full_check=True)
        self.input_names = [x.name for x in self.model.graph.input]
        self.output_names = [x.name for x in self.model.graph.output]
        self.op_types = [node.op_type for node in self.model.graph.node]
        self.initializers = {
            x.name: onnx.numpy_helper.to_array(x) for x in self.model.graph.initializer
        }

    def run(self, *arrays):
        """Return the list of outputs. A failure of the runtime is a RuntimeError."""
        inputs = dict(zip(self.input_names, map(np.asarray, arrays), strict=True))
        if not ONNXRUNTIME_PYTHON:
            try:
                with np.errstate(all="ignore"):
                    return [*map(np.asarray, ReferenceEvaluator(self.model).run(None, inputs))]
            except Exception as error:
                raise RuntimeError(str(error)) from error
        worker = start_worker()
        pickle.dump((self.content, inputs), worker.stdin)
        worker.stdin.flush()
        response = pickle.load(worker.stdout)
        if isinstance(response, str):
            raise RuntimeError(response)
        return response

    def assert_matches(self, function, *arrays, tolerance=1e-5, may_squeeze=False):
        """Compare the outputs with those of `function` in eager code."""
        with evaluation_mode(), tg.no_grad(), np.errstate(all="ignore"):
            expected = [np.asarray(get_data(x)) for x in get_leaves(function(*arrays))]
        for actual, array in zip(self.run(*get_leaves(arrays)), expected, strict=True):
            if may_squeeze:
                actual, array = actual.squeeze(), array.squeeze()
            if array.dtype.kind == "f":
                np.testing.assert_allclose(actual, array, tolerance, tolerance, strict=True)
            else:
                np.testing.assert_array_equal(actual, array, strict=True)


def draw_normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)
