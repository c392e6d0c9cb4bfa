"""Times one of the models of the section `models`, in this process.

python benchmarks/speed/model.py gpt layers [batch=1 dtype=float64 optimizer=sgd ...]
"""

import argparse
import os
import statistics
from importlib import import_module

from models.report import SIDES
from models.specifications import STANDARD_SHAPES, make_model_workload

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=STANDARD_SHAPES)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("settings", nargs="*", help="KEY=VALUE: a size, optimizer or dtype")
    options = parser.parse_args()
    os.environ.setdefault("TINYGRAD_ML_CACHE_DIR", "")
    settings = dict(setting.split("=") for setting in options.settings)
    workload = make_model_workload(
        options.name, **{k: int(v) if v.isdigit() else v for k, v in settings.items()}
    )
    if options.side == "layers" and not workload.has_layers:
        parser.error(f"{options.name} has no layers: use the side `arrays`")
    library, *args = SIDES[options.side]
    samples = import_module(f"models.with_{library}").measure_model(workload, *args)
    first_milliseconds, checksum = next(samples)
    times, peaks = zip(*(next(samples) for _ in range(3)), strict=True)
    microseconds = statistics.median(times)
    print(
        f"{options.name} {options.side}: {microseconds:,.1f} µs a step, "
        f"{workload.count_flops() / microseconds / 1e3:.1f} GFLOP/s, "
        f"first call {first_milliseconds:,.0f} ms, peak {peaks[-1]:.0f} MB, "
        f"checksum {checksum[0]:.6g} to {checksum[-1]:.6g}"
    )
