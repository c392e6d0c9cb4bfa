"""Runs `tg.minimize` on NIST's nonlinear regressions: python benchmarks/nist.py DIRECTORY

DIRECTORY holds the 27 .dat files of the NIST Statistical Reference Datasets.
"""

import argparse
import re
from pathlib import Path

import numpy as np
from numpy import arctan, cos, exp, pi, sin

import tinygrad_ml as tg


def rational_function(x, *b):
    """A ratio of polynomials of equal degree, whose denominator has the constant term 1."""
    numerator, denominator = b[: len(b) // 2 + 1], (1, *b[len(b) // 2 + 1 :])
    return sum(c * x**i for i, c in enumerate(numerator)) / sum(
        c * x**i for i, c in enumerate(denominator)
    )


def harmonic(x, period, a, b):
    return a * cos(2 * pi * x / period) + b * sin(2 * pi * x / period)


def gaussian_peak(x, height, centre, width):
    return height * exp(-((x - centre) ** 2) / width**2)


MODELS = {
    "Bennett5": lambda x, a, b, c: a * (b + x) ** (-1 / c),
    "BoxBOD|Misra1a": lambda x, a, b: a * (1 - exp(-b * x)),
    "Chwirut.": lambda x, a, b, c: exp(-a * x) / (b + c * x),
    "DanWood": lambda x, a, b: a * x**b,
    "ENSO": lambda x, a, *b: (
        a + harmonic(x, 12, *b[:2]) + harmonic(x, *b[2:5]) + harmonic(x, *b[5:])
    ),
    "Eckerle4": lambda x, a, b, c: a / b * exp(-0.5 * ((x - c) / b) ** 2),
    "Gauss.": lambda x, a, b, *c: (
        a * exp(-b * x) + gaussian_peak(x, *c[:3]) + gaussian_peak(x, *c[3:])
    ),
    "Hahn1|Kirby2|Thurber": rational_function,
    "Lanczos.": lambda x, *b: sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4)),
    "MGH09": lambda x, a, b, c, d: a * (x**2 + x * b) / (x**2 + x * c + d),
    "MGH10": lambda x, a, b, c: a * exp(b / (x + c)),
    "MGH17": lambda x, a, b, c, d, e: a + b * exp(-x * d) + c * exp(-x * e),
    "Misra1b": lambda x, a, b: a * (1 - (1 + b * x / 2) ** -2),
    "Misra1c": lambda x, a, b: a * (1 - (1 + 2 * b * x) ** -0.5),
    "Misra1d": lambda x, a, b: a * b * x / (1 + b * x),
    "Nelson": lambda x1, x2, a, b, c: a - b * x1 * exp(-c * x2),  # of log y
    "Rat42": lambda x, a, b, c: a / (1 + exp(b - c * x)),
    "Rat43": lambda x, a, b, c, d: a / (1 + exp(b - c * x)) ** (1 / d),
    "Roszman1": lambda x, a, b, c, d: a - b * x - arctan(c / (x - d)) / pi,
}


def fit_problem(path):
    """For each start: the certified digits reached, the loss over the certified, the result."""
    text = path.read_text()
    *starts, certified, _ = np.loadtxt(re.findall(r"^ +b\d =(.*)", text, re.MULTILINE)).T
    certified_loss = float(re.search(r"Sum of Squares: +(\S+)", text)[1])
    y, *x = np.loadtxt(text[text.rindex("Data:") :].splitlines()[1:]).T
    y = np.log(y) if path.stem == "Nelson" else y
    (model,) = [model for name, model in MODELS.items() if re.fullmatch(name, path.stem)]
    for start in starts:
        params = [tg.Value(initial_value) for initial_value in start]
        result = tg.minimize(lambda p=params: ((model(*x, *p) - y) ** 2).sum(), params)
        error = abs([param.item() for param in params] / certified - 1).max()
        yield -np.log10(np.clip(error, 1e-11, 1)) + 0.0, result.loss / certified_loss, result


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data_directory", type=Path)
runs = []
for path in sorted(parser.parse_args().data_directory.glob("*.dat")):
    for start, (digits, excess, result) in enumerate(fit_problem(path), 1):
        runs.append((digits >= 4, result.converged, result.converged and excess > 1.01))
        print(
            f"{path.stem:9} {start} {digits:5.1f} digits, {excess:9.4f}x certified loss. {result}"
        )
reached, converged, falsely_converged = np.sum(runs, 0)
print(f"{reached} of {len(runs)} runs reach 4 certified digits.")
print(f"{converged} converged, {falsely_converged} of them over 1% above the certified loss.")
