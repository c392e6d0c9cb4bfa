"""What to call instead of a library function that converts its arguments to arrays."""

from types import FrameType, FunctionType

# By the name of a function or a package, as a user imports it.
_REPLACEMENTS = frozendict(
    {
        **{
            f"scipy.special.{name}": f"tg.{name}"
            for name in [
                "logsumexp",
                "softmax",
                "log_softmax",
                "polygamma",
                "multigammaln",
                "sinc",
            ]
        },
        **{
            f"scipy.linalg.{name}": f"tg.{name}"
            for name in ("solve_triangular", "cho_solve", "expm")
        },
        **{
            f"scipy.linalg.{name}": f"np.linalg.{name}"
            for name in [
                "solve",
                "inv",
                "det",
                "norm",
                "eigh",
                "eigvalsh",
                "svd",
                "svdvals",
                "qr",
                "pinv",
                "lstsq",
            ]
        },
        "scipy.linalg.cholesky": "np.linalg.cholesky(a, upper=not lower)",
        "scipy.linalg.cho_factor": "(np.linalg.cholesky(a), True)",
        "scipy.linalg.block_diag": "np.block, with arrays of zeros",
        "scipy.linalg.toeplitz": "c[scipy.linalg.toeplitz(np.arange(len(c)))]",
        "scipy.spatial.cdist": "np.linalg.norm(a[:, None] - b, axis=-1)",
        "scipy.integrate.trapezoid": "np.trapezoid",
        "scipy.integrate": "a fixed-step rule, with tg.scan for an ODE",
        "scipy.optimize": "tg.minimize, or pass SciPy tg.value_and_grad(f) with jac=True",
        "scipy.stats": "tg.distributions, or write the density with scipy.special's ufuncs",
        "numpy.polynomial.polyval": "np.polyval(c[::-1], x)",
        "numpy.lib.__getitem__": "np.hstack for np.r_, and np.column_stack for np.c_",
        "numpy.full": "value * np.ones(shape)",
    }
)


def describe_replacement(frame: FrameType | None) -> str:
    """Return a sentence for the SciPy or NumPy call that `frame` is part of, or "" if none."""
    package = function_name = ""
    while frame is not None:  # the outermost of the library's frames is what the user called
        path = str(frame.f_globals.get("__name__")).split(".")
        if path[0] not in ("scipy", "numpy"):
            break
        if not (len(path) > 1 and path[1] == "_lib"):  # SciPy's decorators
            package = ".".join([name for name in path[:2] if not name.startswith("_")])
            function_name = frame.f_code.co_name
        elif isinstance(wrapped := frame.f_locals.get("f"), FunctionType):  # its batching decorator
            package, function_name = ".".join(wrapped.__module__.split(".")[:2]), wrapped.__name__
        frame = frame.f_back
    replacement = _REPLACEMENTS.get(f"{package}.{function_name}", _REPLACEMENTS.get(package))
    return f"In place of this call of {package}, use {replacement}." if replacement else ""
