"""One measurement with one library, in a process of its own that takes a sample when asked."""

import json
import os
import pickle
import subprocess
import sys
from importlib import import_module

PACKAGES = {"model": "models.", "eager_model": "models.", "first_pass": "startup."}


class Worker:
    def __init__(self, library, measurement, workload, *args, **environment):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        self.description = f"{measurement} of {workload} with {library}"
        request = pickle.dumps([library, measurement, workload, args]).hex()
        self.process = subprocess.Popen(
            [sys.executable, __file__, request],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=inherited | {"TINYGRAD_ML_CACHE_DIR": ""} | environment,
            text=True,
        )

    def request_sample(self):
        print(file=self.process.stdin, flush=True)

    def read_response(self):
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self.description} failed")
        return json.loads(line)

    def take_sample(self):
        self.request_sample()
        return self.read_response()

    def __enter__(self):
        self.read_response()  # wait until its imports have finished
        return self

    def __exit__(self, *error):
        self.process.communicate()


def serve(library, measurement, workload, args):
    """Print a sample for each input line. `measure_<measurement>` returns an iterator of them."""
    package = PACKAGES.get(measurement, "")
    measure = getattr(import_module(f"{package}with_{library}"), f"measure_{measurement}")
    print("null", flush=True)
    samples = None
    for _ in sys.stdin:
        samples = samples or measure(workload, *args)
        print(json.dumps(next(samples)), flush=True)


if __name__ == "__main__":
    serve(*pickle.loads(bytes.fromhex(sys.argv[1])))
