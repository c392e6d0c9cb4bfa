"""Write `files/<version>.zip`: each case's pickle and its results, from the installed release.

Run `python -m tests.compatibility.make_fixtures` once for each release. Existing archives stand for
users' files, so they are never overwritten. `0.1.0.zip` was written by commit a68e2ad.
With the names of cases as arguments, it writes only those, to `files/<version>-<first name>.zip`.
"""

import json
import pickle
import sys
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

import tinygrad_ml as tg
from tests.compatibility.cases import CASES, FIXTURE_DIRECTORY

stem = "-".join([tg.__version__, *sys.argv[1:2]])
with ZipFile(FIXTURE_DIRECTORY / f"{stem}.zip", "x", ZIP_DEFLATED) as archive:
    for name in sys.argv[1:] or CASES:
        build, evaluate = CASES[name]
        tg.seed(0)
        serialized = pickle.dumps(build())
        results = [np.asarray(result).tolist() for result in evaluate(pickle.loads(serialized))]
        archive.writestr(f"{name}.pickle", serialized)
        archive.writestr(f"{name}.json", json.dumps(results))
