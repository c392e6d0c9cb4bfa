import pytest

import tinygrad_ml as tg
from tests.export.runtimes import ExportedFile


@pytest.fixture(scope="session")
def output_path(tmp_path_factory):
    return tmp_path_factory.mktemp("export") / "model.onnx"


@pytest.fixture
def export(output_path):
    """Exports a model, checks the file and returns it."""

    def export_and_check(model, example, **options):
        tg.export_onnx(model, example, output_path, **options)
        return ExportedFile(output_path)

    tg.seed(0)
    return export_and_check
