import pytest

import tinygrad_ml as tg


@pytest.fixture(params=[lambda function: function, tg.jit], ids=["eager", "jit"])
def run(request):
    """Wraps a function, so that a test covers both eager and compiled code."""
    tg.seed(0)
    return request.param
