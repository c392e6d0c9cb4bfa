"""Guards on the global options of libraries, for the libraries that a trace used."""

import copy
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tinygrad_ml.compiler.frontend.guards.checks import Guard, Path

# By package name: a function from the imported package to its options.
_OPTION_GETTERS: dict[str, Callable[[Any], object]] = {
    "decimal": lambda decimal: (decimal.getcontext().prec, decimal.getcontext().rounding),
    "mpmath": lambda mpmath: mpmath.mp.prec,
    "numpy": lambda numpy: numpy.geterr(),
    "pandas": lambda pandas: pandas.options.d,
    "sklearn": lambda sklearn: sklearn.get_config(),
    "torch": lambda torch: str(torch.get_default_dtype()),
}


def make_option_guards(package_names: Iterable[str]) -> list[Guard]:
    """Return a guard on the options of each of `package_names` that has any."""
    guards = []
    for name in sorted(_OPTION_GETTERS.keys() & package_names & sys.modules.keys()):
        get_options, package = _OPTION_GETTERS[name], sys.modules[name]
        path = Path(None, name, "options of", is_internal=True)
        expected = copy.deepcopy(get_options(package))
        guards.append(Guard(path, "{0}({1}) == {2}", get_options, package, expected))
    return guards
