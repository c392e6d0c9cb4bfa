"""The chart of `fit` against its peers."""

import numpy as np
from matplotlib.figure import Figure

COLOURS = {"tinygrad_ml": "#0072b2", "JAX, lax.scan": "#e69f00", "PyTorch eager": "#999999"}


def save_chart(results, path):
    """`results` has, for each workload, the microseconds a step of each side."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    microseconds = np.array(list(results.values()))
    for n, (library, colour) in enumerate(COLOURS.items()):
        positions = np.arange(len(results)) + 0.27 * (n - 1)
        bars = axes.bar(positions, microseconds[:, n], 0.26, label=library, color=colour)
        axes.bar_label(bars, fmt=lambda x: f"{x:.0f}" if x >= 10 else f"{x:.2g}", fontsize=8)
    names = [f"{name}\n{jax / ours:.1f}x JAX" for name, (ours, jax, _) in results.items()]
    axes.set_xticks(range(len(results)), names)
    axes.set(yscale="log", ylabel="µs a training step (lower is better)")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, metadata={"Date": None})
