"""Prints the tables in tinygrad_ml/compiler/codegen/polynomials.py. Needs mpmath.

Each polynomial interpolates its function at Chebyshev points, computed with 60 digits.
"""

import numpy as np


def main():
    import mpmath as mp  # here, as pytest imports this file and the tests do not need mpmath

    def normal_tail(centered_t):
        t = centered_t + 0.5
        a = 4 * t / (1 - t)
        return ((a + 1) * mp.ncdf(-a) * mp.exp(a * a / 2) - 0.5) / t

    mp.mp.dps = 60
    half_ln2, max_angle_squared = mp.log(2) / 2 + 0.001, (mp.pi / 4 + 0.001) ** 2
    sqrt = mp.sqrt
    fits = {  # function, start, then the end and the number of terms for float and for double
        "EXP": (lambda r: (mp.expm1(r) - r) / r**2, -half_ln2, (half_ln2, 5), (half_ln2, 11)),
        "LOG": (lambda z: (2 * mp.atanh(sqrt(z)) / sqrt(z) - 2) / z, 0, (0.0295, 3), (0.0295, 7)),
        "SIN": (
            lambda z: (mp.sinc(sqrt(z)) - 1) / z,
            0,
            (max_angle_squared, 3),
            (max_angle_squared, 6),
        ),
        "COS": (
            lambda z: (mp.cos(sqrt(z)) - 1) / z,
            0,
            (max_angle_squared, 4),
            (max_angle_squared, 7),
        ),
        "ERF": (lambda z: mp.erf(sqrt(z)) / sqrt(z) - 1, 0, (1, 7), (1, 13)),
        "NORMAL_TAIL": (normal_tail, -0.5, (15 / 19 - 0.5, 10), (39 / 43 - 0.5, 23)),
    }
    for name, (function, start, *precisions) in fits.items():
        print(f"{name} = {{")
        for element, (end, term_count) in zip(("float", "double"), precisions, strict=True):
            dtype = np.float32 if element == "float" else np.float64
            coefficients = mp.chebyfit(lambda x, f=function: f(x + 1e-25), [start, end], term_count)
            print(f'    "{element}": ({", ".join(str(dtype(c)) for c in coefficients)}),')
        print("}")


if __name__ == "__main__":
    main()
