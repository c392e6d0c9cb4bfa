"""The sections `lengths`, `disk_cache` and `eager_models`."""

import tempfile

import numpy as np
from models.specifications import STANDARD_SHAPES, make_model_workload
from tables import format_ratio, print_header, print_row
from worker import Worker
from workloads import LENET, PINN, STANDARD

PACKAGE = "tinygrad_ml"
SEQUENCE_MODELS = "Python loop", "`tg.scan`", "`nn.LSTM`", "Transformer"


def take_samples(sample_count, *args, **environment):
    with Worker(*args, **environment) as worker:
        return [worker.take_sample() for _ in range(sample_count)]


def report_lengths(options):
    title = "The first pass over 12 batches of 12 lengths, s"
    print_header(title, "Model", "Eager", "`jit`", "`fit` on each batch", "Most extra time")
    for name in SEQUENCE_MODELS:
        samples = [
            [
                take_samples(1, PACKAGE, "first_pass", name, side)[0]
                for side in ("eager", "jit", "fit")
            ]
            for _ in range(options.processes)
        ]
        times, losses = np.min(samples, axis=0).T
        np.testing.assert_allclose(losses, losses[0], 1e-3)
        print_row(name, *times, max(times) - times[0])


def measure_first_call(workload, directory):
    if workload.name in STANDARD_SHAPES:
        arguments = "model", workload, "layers" if workload.has_layers else "arrays"
        return take_samples(1, PACKAGE, *arguments, TINYGRAD_ML_CACHE_DIR=directory)[0][0]
    return take_samples(1, PACKAGE, "first_step", workload, TINYGRAD_ML_CACHE_DIR=directory)[0]


def report_disk_cache(options):
    header = "Workload", "No cache", "Empty cache", "Second process", "No cache over second"
    print_header("The first step of a process, ms", *header)
    for workload in (*STANDARD[::2], PINN, LENET, *map(make_model_workload, STANDARD_SHAPES)):
        samples = []
        for _ in range(options.processes):
            with tempfile.TemporaryDirectory() as directory:
                paths = "", directory, directory
                samples.append([measure_first_call(workload, path) for path in paths])
        times = np.min(samples, axis=0)
        print_row(workload.name, *times, format_ratio(times[0] / times[2]))


def measure_step_time(*args):
    """Return the checksum and the median microseconds a step."""
    (_, checksum), *samples = take_samples(4, *args)
    return checksum, np.median(samples, axis=0)[0]


def report_eager_models(options):
    print_header("Eager models, µs a step", "Model", PACKAGE, "PyTorch", "Ratio")
    for workload in map(make_model_workload, STANDARD_SHAPES):
        style = "layers" if workload.has_layers else "arrays"
        checksum, ours = measure_step_time(PACKAGE, "eager_model", workload, style)
        expected, torch = measure_step_time("torch", "model", workload)
        np.testing.assert_allclose(checksum, expected, 1e-3, 1e-6)
        print_row(workload.name, ours, torch, format_ratio(torch / ours))
