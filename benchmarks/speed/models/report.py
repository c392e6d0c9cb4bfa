"""The sections `models` and `random_models`."""

from contextlib import ExitStack
from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np
from tables import format_ratio, print_header, print_row
from worker import Worker

from models.specifications import STANDARD_SHAPES, make_model_workload, sample_model_workload

SIDES = {
    "arrays": ("tinygrad_ml", "arrays"),
    "layers": ("tinygrad_ml", "layers"),
    "jax": ("jax",),
    "torch": ("torch",),
}
OUR_SIDES, PEER_SIDES = ("arrays", "layers"), ("jax", "torch")
HEADER = "Arrays", "Layers", "JAX", "PyTorch"
CHECKSUM_TOLERANCES = {"float32": 1e-3, "float64": 1e-6}


@dataclass(frozen=True)
class Comparison:
    """Each figure by side, from that side's best process."""

    first_milliseconds: dict
    step_microseconds: dict
    peak_megabytes: dict


def measure_sides(workload, sides):
    """Return a row of `Comparison`'s figures for each side, and check that their results agree."""
    workers = [Worker(SIDES[side][0], "model", workload, *SIDES[side][1:]) for side in sides]
    with ExitStack() as stack:
        for worker in workers:
            stack.enter_context(worker)
        first_times, checksums = zip(*(worker.take_sample() for worker in workers), strict=True)
        samples = [[worker.take_sample() for worker in workers] for _ in range(3)]
    for side, checksum in zip(sides, checksums, strict=True):
        np.testing.assert_allclose(
            checksum,
            checksums[-1],
            CHECKSUM_TOLERANCES[workload.dtype],
            1e-6,
            err_msg=f"{side} and {sides[-1]} disagree on {workload}",
        )
    return np.column_stack([first_times, np.median(samples, axis=0)])


def compare_sides(workload, process_count):
    sides = [side for side in SIDES if side != "layers" or workload.has_layers]
    figures = np.min([measure_sides(workload, sides) for _ in range(process_count)], axis=0)
    return Comparison(*(dict(zip(sides, column, strict=True)) for column in figures.T))


def get_cells(figures):
    return [figures.get(side, "") for side in SIDES]


def get_our_worst(figures):
    return max(figures[side] for side in OUR_SIDES if side in figures)


def compute_ratio(figures, peers=PEER_SIDES):
    """Return the best peer's figure over the worse of ours."""
    return min(figures[side] for side in peers) / get_our_worst(figures)


def measure_product_peak():
    """Return the GFLOP/s of a large float32 matrix product on all cores, in the fastest library."""
    peaks = []
    for library in ("hardware", "torch"):
        with Worker(library, "product_peak", None) as worker:
            peaks.append(worker.take_sample())
    return max(peaks)


def report_models(options):
    peak, comparisons = measure_product_peak(), {}
    title = f"Models, µs a step (matrix products peak at {peak:.0f} GFLOP/s)"
    print_header(title, "Model", *HEADER, "Faster peer over our slower", "MFLOP", "Share of peak")
    for workload in map(make_model_workload, STANDARD_SHAPES):
        comparisons[workload.name] = compare_sides(workload, options.processes)
        times, flop_count = comparisons[workload.name].step_microseconds, workload.count_flops()
        share = flop_count / get_our_worst(times) / 1e3 / peak
        ratio = format_ratio(compute_ratio(times))
        print_row(workload.name, *get_cells(times), ratio, flop_count / 1e6, f"{share:.0%}")
    mean = geometric_mean(compute_ratio(c.step_microseconds) for c in comparisons.values())
    print_row("Geometric mean", "", "", "", "", format_ratio(mean), "", "")
    print_header("Models, ms for the first call", "Model", *HEADER, "JAX over our slower")
    for name, comparison in comparisons.items():
        times = comparison.first_milliseconds
        print_row(name, *get_cells(times), format_ratio(compute_ratio(times, ["jax"])))
    print_header("Models, peak MB of the process", "Model", *HEADER)
    for name, comparison in comparisons.items():
        print_row(name, *get_cells(comparison.peak_megabytes))


def report_random_models(options):
    rng, ratios = np.random.default_rng(options.seed), []
    title = f"Models of random shapes (seed {options.seed}), µs a step"
    print_header(title, "Model", *HEADER, "Faster peer over our slower")
    for name in STANDARD_SHAPES:
        workload = sample_model_workload(name, rng)
        times = compare_sides(workload, 1).step_microseconds
        ratios.append(compute_ratio(times))
        print_row(str(workload), *get_cells(times), format_ratio(ratios[-1]))
    print_row("Geometric mean", "", "", "", "", format_ratio(geometric_mean(ratios)))
