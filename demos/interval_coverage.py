"""Plot the coverage of each 95% interval for an error rate."""

import matplotlib.pyplot as plt
import numpy as np
from _common import parse_arguments
from scipy.stats import binom

from tinygrad_ml import stats

ROW_COUNT = 100
TRUE_ERROR = 0.02
COLOURS = {"normal": "#d55e00", "wilson": "#0072b2", "auto": "#cc79a7", "exact": "#009e73"}

args = parse_arguments(__doc__)
counts = np.arange(ROW_COUNT + 1)
rates = np.linspace(0.001, 0.3, 100 if args.quick else 600)
error_counts = np.random.default_rng(0).binomial(ROW_COUNT, TRUE_ERROR, size=50)

figure, axes = plt.subplots(2, 4, figsize=(14, 6), sharey="row", layout="constrained")
for (method, colour), (interval_axes, coverage_axes) in zip(COLOURS.items(), axes.T, strict=True):
    intervals = [stats.error_interval(errors, ROW_COUNT, method=method) for errors in counts]
    low, high = np.array([(interval.low, interval.high) for interval in intervals]).T

    is_miss = (low[error_counts] > TRUE_ERROR) | (high[error_counts] < TRUE_ERROR)
    positions = np.arange(len(error_counts))
    interval_axes.vlines(
        positions, low[error_counts], high[error_counts], np.where(is_miss, "black", colour)
    )
    interval_axes.plot(positions[is_miss], error_counts[is_miss] / ROW_COUNT, "x", color="black")
    interval_axes.axhline(TRUE_ERROR, color="black", linewidth=1)
    interval_axes.set_title(
        f"{method.capitalize()}: {is_miss.sum()} of {len(is_miss)} intervals miss (×)"
    )
    interval_axes.set_xlabel(f"test sets of {ROW_COUNT} rows, true error {TRUE_ERROR:.0%}")

    # Coverage is the probability of the counts whose interval contains the true rate.
    is_covered = (low <= rates[:, None]) & (rates[:, None] <= high)
    coverage = (binom.pmf(counts, ROW_COUNT, rates[:, None]) * is_covered).sum(axis=1)
    coverage_axes.plot(rates, coverage, color=colour)
    coverage_axes.axhline(0.95, color="black", linestyle="--", linewidth=1)
    coverage_axes.set(xlabel="true error", ylim=(0.7, 1.005))
    print(f"{method}: covers {coverage.mean():.1%} on average, {coverage.min():.1%} at worst")

axes[0, 0].set_ylabel("95% interval")
axes[1, 0].set_ylabel("coverage")
figure.savefig(args.out / "interval_coverage.png", dpi=80)
print(f"Saved {args.out / 'interval_coverage.png'}")
