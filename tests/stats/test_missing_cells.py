import numpy as np
import pandas as pd
import pytest

from tinygrad_ml.stats._checks import is_missing


@pytest.mark.filterwarnings("error")
def test_nan_among_objects_is_missing_without_a_warning():
    # The warning needs enough comparisons for the interpreter to specialise them for floats.
    cells = np.array([[1.5, np.nan]] * 5000 + [[None, pd.NA]], dtype=object)
    assert is_missing(cells).tolist() == [[False, True]] * 5000 + [[True, True]]
