"""Pickles written by every release load, and give the results that they gave in that release."""

import io
import json
import pickle
import pickletools
import re
from operator import attrgetter
from zipfile import Path as ArchivePath

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compatibility.cases import CASES, FIXTURE_DIRECTORY

PICKLE_PATHS = [
    path
    for archive in sorted(FIXTURE_DIRECTORY.glob("*.zip"))
    for path in ArchivePath(archive).glob("*.pickle")
]


def test_every_case_has_a_stored_pickle():
    assert {path.stem for path in PICKLE_PATHS} == set(CASES)


@pytest.mark.parametrize("is_pickled_again", [False, True])
@pytest.mark.parametrize("path", PICKLE_PATHS, ids=lambda path: path.stem)
def test_released_pickle_gives_stored_results(path, is_pickled_again):
    loaded = pickle.loads(path.read_bytes())
    if is_pickled_again:
        loaded = pickle.loads(pickle.dumps(loaded))
    _, evaluate = CASES[path.stem]
    expected_results = json.loads((path.parent / f"{path.stem}.json").read_bytes())
    for actual, expected in zip(evaluate(loaded), expected_results, strict=True):
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-4, atol=1e-6)
        else:
            assert np.asarray(actual).tolist() == expected


@pytest.mark.parametrize("path", PICKLE_PATHS, ids=lambda path: path.stem)
def test_new_pickle_names_no_source_file(path):
    class_paths = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            # Python pickles a function, such as `tg.exp` in a Sequential, by its defining module.
            if module.startswith("tinygrad_ml") and getattr(tg, name, None) is not found:
                class_paths.add(module)
            return found

    build, _ = CASES[path.stem]
    serialized = pickle.dumps(build())
    RecordingUnpickler(io.BytesIO(serialized)).load()
    assert class_paths == {"tinygrad_ml.pickling"}
    strings = [arg for _, arg, _ in pickletools.genops(serialized) if isinstance(arg, str)]
    source_path = re.compile(r"(distributions|estimators|nn|optim|stats|training)\.(?!scalar)\w+\.")
    assert list(filter(source_path.match, strings)) == []


def test_every_public_object_of_release_0_1_0_resolves():
    """Each line of the file is a public name, and the path under which 0.1.0 pickled it."""
    for line in (FIXTURE_DIRECTORY / "0.1.0-paths.txt").read_text().splitlines():
        public_name, module, name = line.split()
        loaded = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert loaded is attrgetter(public_name)(tg), line
