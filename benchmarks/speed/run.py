"""Times tinygrad_ml beside its peers, and prints the tables of docs/speed.md.

    python benchmarks/speed/run.py [SECTION ...] [--seed N] [--networks N] [--chart PATH]
    python benchmarks/speed/run.py regression [--baseline COMMIT]

Each library has processes of its own. They alternate, so machine load affects them equally.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from chart import save_chart
from models.report import report_models, report_random_models
from startup.report import report_disk_cache, report_eager_models, report_lengths
from tables import format_ratio, print_header, print_row
from worker import Worker
from workloads import LENET, PINN, SMALL, STANDARD, make_unrolled_workload, sample_workload

PACKAGE = "tinygrad_ml"
PROJECT_DIRECTORY = Path(__file__).parents[2]
DIGITS, TABULAR, MNIST = STANDARD[2:5]


def measure_with_peers(
    measurement, workload, *args, peers=("jax",), process_count=3, sample_count=3
):
    """Our figure, and then each peer's."""
    factories = [partial(Worker, name, measurement, workload, *args) for name in (PACKAGE, *peers)]
    return measure_interleaved(factories, process_count, sample_count)


def measure_interleaved(worker_factories, process_count, sample_count):
    """Return, for each factory, the median of a process's samples in its best process."""
    medians = []
    for _ in range(process_count):
        workers = [create_worker() for create_worker in worker_factories]
        with ExitStack() as stack:
            for worker in workers:
                stack.enter_context(worker)
            samples = [[worker.take_sample() for worker in workers] for _ in range(sample_count)]
        medians.append(np.median(samples, axis=0))
    return np.min(medians, axis=0).tolist()


def measure_once(library, measurement, workload):
    with Worker(library, measurement, workload) as worker:
        return worker.take_sample()


def compare_with_peer(measurement, workloads, peer, sample_count=3):
    ratios = []
    for workload in workloads:
        ours, peer_time = measure_with_peers(
            measurement, workload, peers=[peer], sample_count=sample_count
        )
        ratios.append(peer_time / ours)
        print_row(workload.name, ours, peer_time, format_ratio(ratios[-1]))
    return ratios


def report_fit(options):
    peak = max(measure_once("hardware", "peak", DIGITS) for _ in range(3))
    header = "tinygrad_ml", "JAX `lax.scan`", "PyTorch", "Against JAX", "Share of one core's peak"
    print_header(f"`fit`, µs a step (one core's peak: {peak:.0f} GFLOP/s)", "Workload", *header)
    results = {}
    for workload in STANDARD:
        ours, jax, torch = results[workload.name] = measure_with_peers(
            "fit", workload, peers=["jax", "torch"]
        )
        share = 2 * workload.multiply_adds / ours / 1e3 / peak
        print_row(workload.name, ours, jax, torch, format_ratio(jax / ours), f"{share:.0%}")
    mean = geometric_mean(jax / ours for ours, jax, _ in results.values())
    print_row("Geometric mean", "", "", "", format_ratio(mean), "")
    options.chart.parent.mkdir(parents=True, exist_ok=True)
    save_chart(results, options.chart)


def report_jit(options):
    print_header("`jit` called per step, µs", "Workload", PACKAGE, "`jax.jit`", "Ratio")
    mean = geometric_mean(compare_with_peer("compiled_step", SMALL, "jax"))
    print_row("Geometric mean", "", "", format_ratio(mean))
    compare_with_peer("compiled_step", [PINN], "jax")


def report_first(options):
    print_header("The first compiled step, ms", "Workload", PACKAGE, "JAX", "Ratio")
    compare_with_peer("first_step", [*STANDARD, PINN, LENET], "jax", sample_count=1)


def report_eager(options):
    print_header("Eager steps, µs", "Workload", PACKAGE, "PyTorch", "Ratio")
    mean = geometric_mean(compare_with_peer("eager_step", SMALL, "torch"))
    print_row("Geometric mean", "", "", format_ratio(mean))
    compare_with_peer("eager_step", STANDARD[len(SMALL) :], "torch")


def report_lenet(options):
    print_header(
        "LeNet-5 at batch 64, µs a step", "`fit`", "`jax.jit`", "PyTorch", "Against the faster"
    )
    ours, torch = measure_with_peers("fit", LENET, peers=["torch"])
    jax = min(
        measure_once("jax", "compiled_step", LENET) for _ in range(3)
    )  # lax.scan is far slower here
    print_row(ours, jax, torch, format_ratio(min(jax, torch) / ours))


def report_scalars(options):
    print("\n### Scalars\n", flush=True)
    subprocess.run([sys.executable, Path(__file__).parents[1] / "scalars.py"], check=True)


def report_scaling(options):
    subprocess.run([sys.executable, Path(__file__).with_name("scaling.py")], check=True)


def report_networks(options):
    rng = np.random.default_rng(options.seed)
    workloads = [sample_workload(rng) for _ in range(options.networks)]
    results = [
        (workload, *measure_with_peers("fit", workload, process_count=1)) for workload in workloads
    ]
    results.sort(key=lambda result: result[2] / result[1])
    title = f"The worst of {len(results)} random networks (seed {options.seed}), µs a step"
    print_header(title, "Network", PACKAGE, "JAX `lax.scan`", "Ratio")
    for workload, ours, jax in results[:5]:
        print_row(str(workload), ours, jax, format_ratio(jax / ours))
    print_row(
        "Geometric mean of all", "", "", format_ratio(geometric_mean(j / o for _, o, j in results))
    )


def report_predict(options):
    header = "`tg.predict`", "`jax.jit`", "PyTorch", "`tg.jit(model)`"
    print_header(f"Predicting with {TABULAR.name}, µs a call", "Rows", *header)
    for rows in (1, 1_000_000):
        figures = measure_with_peers(
            "predict", TABULAR, rows, peers=["jax", "torch"], process_count=2
        )
        print_row(
            f"{rows:,}",
            *figures,
            *measure_with_peers("compiled_predict", TABULAR, rows, peers=[], process_count=2),
        )


def report_unrolling(options):
    header = "First step, ms", "JAX's", "Later steps, µs", "JAX's"
    print_header("A recurrent network, unrolled", "Time steps", *header)
    for workload in map(make_unrolled_workload, (20, 200)):
        first_steps = measure_with_peers("first_step", workload, process_count=1, sample_count=1)
        print_row(
            str(workload.time_steps),
            *first_steps,
            *measure_with_peers("compiled_step", workload, process_count=1),
        )
    print_row(
        "2,000", measure_once(PACKAGE, "first_step", make_unrolled_workload(2000)), "", "", ""
    )


def report_subnormal(options):
    print_header(
        "Adam's moments decayed to subnormal numbers, µs a step", "Workload", "Early", "Late"
    )
    print_row(
        DIGITS.name,
        *[measure_with_peers(name, DIGITS, peers=[])[0] for name in ("fit", "late_fit")],
    )


def report_contention(options):
    header = "Default", "`OMP_NUM_THREADS=1`"
    print_header("Two trainings at once, µs a step of the slower", "Workload", *header)

    def sample_slower_worker(one, other):
        one.request_sample()
        return max(other.take_sample(), one.read_response())

    for workload in (TABULAR, MNIST):
        with ExitStack() as stack:
            pairs = [
                [
                    stack.enter_context(Worker(PACKAGE, "long_fit", workload, **settings))
                    for _ in range(2)
                ]
                for settings in ({}, {"OMP_NUM_THREADS": "1"})
            ]
            samples = [[sample_slower_worker(*pair) for pair in pairs] for _ in range(16)]
        print_row(workload.name, *np.median(samples[1:], axis=0))


def report_footprint(options):
    def measure_import_time(name):
        code = f"import time; t = time.perf_counter(); import {name}; print(time.perf_counter()-t)"
        return float(subprocess.check_output([sys.executable, "-c", code], env=installed)) * 1e3

    installed = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # pip compiles what it installs

    print_header("Importing, and memory", "What", PACKAGE, "Peer", "Ours over theirs")
    ours, numpy = np.min(
        [(measure_import_time(PACKAGE), measure_import_time("numpy")) for _ in range(15)], axis=0
    )
    print_row("Import, ms (peer: NumPy)", ours, numpy, format_ratio(ours / numpy))
    (ours, growth), torch = (
        measure_once(library, "memory", MNIST) for library in (PACKAGE, "torch")
    )
    print_row(
        "Peak of `fit` on 60,000 images, MB (peer: PyTorch)",
        ours,
        torch,
        format_ratio(ours / torch),
    )
    print_row("Its growth from epoch 2 to epoch 10, MB", growth, "", "")


def report_regression(options):
    """Time the working tree beside the commit `options.baseline`."""
    cases = [
        *(("fit", workload) for workload in (*STANDARD, LENET)),
        *(("compiled_step", workload) for workload in (*SMALL, PINN, make_unrolled_workload(20))),
        *(("eager_step", workload) for workload in (*SMALL, MNIST, LENET)),
        *(("first_step", workload) for workload in (DIGITS, LENET)),
        *((name, TABULAR, 1) for name in ("predict", "compiled_predict")),
        ("scalar_step", SMALL[1]),
    ]
    archive = subprocess.check_output(
        ["git", "archive", options.baseline, PACKAGE], cwd=PROJECT_DIRECTORY
    )
    header = "Measurement", "Workload", "Working tree", options.baseline, "Speed-up"
    print_header("Against a baseline commit, µs (first step: ms)", *header)
    with tempfile.TemporaryDirectory() as baseline_directory:
        with tarfile.open(fileobj=io.BytesIO(archive)) as baseline_files:
            baseline_files.extractall(baseline_directory)
        for measurement, workload, *args in cases:
            factories = [
                partial(Worker, PACKAGE, measurement, workload, *args, PYTHONPATH=str(directory))
                for directory in (PROJECT_DIRECTORY, baseline_directory)
            ]
            sample_count = 1 if measurement == "first_step" else 3
            current, baseline = measure_interleaved(factories, 2, sample_count)
            print_row(
                measurement, workload.name, current, baseline, format_ratio(baseline / current)
            )


SECTIONS = {
    "models": report_models,
    "random_models": report_random_models,
    "fit": report_fit,
    "jit": report_jit,
    "first": report_first,
    "disk_cache": report_disk_cache,
    "lengths": report_lengths,
    "eager": report_eager,
    "eager_models": report_eager_models,
    "scalars": report_scalars,
    "lenet": report_lenet,
    "networks": report_networks,
    "predict": report_predict,
    "unrolling": report_unrolling,
    "subnormal": report_subnormal,
    "scaling": report_scaling,
    "contention": report_contention,
    "footprint": report_footprint,
    "regression": report_regression,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument(
        "--seed",
        type=int,
        default=time.time_ns() % 10**6,
        help="of the random shapes; default: a fresh one",
    )
    parser.add_argument("--processes", type=int, default=2, help="for each side of `models`")
    parser.add_argument("--networks", type=int, default=24, help="how many random ones")
    parser.add_argument("--chart", type=Path, default=Path("out/speed.svg"))
    parser.add_argument("--baseline", default="a68e2ad", help="commit; default: release 0.1.0")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section called {', '.join(unknown)}")
    for name in options.sections or SECTIONS:
        SECTIONS[name](options)
