"""An autograd engine whose gradients can be seen and checked, and that trains small nets fast."""

import typing as _typing

from tinygrad_ml import _migrations  # noqa: F401  (registers its module finder)
from tinygrad_ml.engine import ops as _ops
from tinygrad_ml.engine.core.modes import no_grad
from tinygrad_ml.engine.ops import *  # noqa: F403
from tinygrad_ml.engine.random import (
    multinomial,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    seed,
)
from tinygrad_ml.engine.utils.advice import make_package_attribute_error as _make_attribute_error
from tinygrad_ml.engine.value import Value

# Everything beyond Values and their operations loads on first use, so that importing is quick.
lazy import tinygrad_ml.distributions as distributions
lazy import tinygrad_ml.estimators as estimators  # noqa: F401
lazy import tinygrad_ml.nn as nn
lazy import tinygrad_ml.optim as optim
lazy import tinygrad_ml.stats as stats
lazy from tinygrad_ml.checking import gradcheck
lazy from tinygrad_ml.compiler.frontend.jit import jit
lazy from tinygrad_ml.compiler.runtime.thread_count import get_num_threads, set_num_threads
lazy from tinygrad_ml.diagnostics import diagnose
lazy from tinygrad_ml.engine.anomaly import detect_anomaly
lazy from tinygrad_ml.engine.tracing.errors import CompileError
lazy from tinygrad_ml.engine.transforms.control_flow import cond, scan, while_loop
lazy from tinygrad_ml.engine.transforms.custom import primitive
lazy from tinygrad_ml.engine.transforms.differentiation import (
    grad,
    hessian,
    jacobian,
    jvp,
    value_and_grad,
    vjp,
)
lazy from tinygrad_ml.engine.transforms.gradients import gradients
lazy from tinygrad_ml.engine.transforms.trees import tree_leaves, tree_map
lazy from tinygrad_ml.engine.transforms.vectorization import vmap
lazy from tinygrad_ml.export import export_onnx
lazy from tinygrad_ml.nn.functional_state import functional_call, stack_module_state
lazy from tinygrad_ml.optim import minimize
lazy from tinygrad_ml.training import History, batches, fit, load, predict, save
lazy from tinygrad_ml.viz import draw, explain, plot_boundary

__version__ = "0.2.0"

# `estimators` is left out, so that a star import works without scikit-learn.
__all__ = [
    "CompileError",
    "History",
    "Value",
    "batches",
    "cond",
    "detect_anomaly",
    "diagnose",
    "distributions",
    "draw",
    "explain",
    "export_onnx",
    "fit",
    "functional_call",
    "get_num_threads",
    "grad",
    "gradcheck",
    "gradients",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "load",
    "minimize",
    "multinomial",
    "nn",
    "no_grad",
    "optim",
    "plot_boundary",
    "predict",
    "primitive",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "save",
    "scan",
    "seed",
    "set_num_threads",
    "stack_module_state",
    "stats",
    "tree_leaves",
    "tree_map",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
__all__ += _ops.__all__

if not _typing.TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        raise _make_attribute_error(name)
