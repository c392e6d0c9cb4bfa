import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from tinygrad_ml.stats.splitting import assign_folds, find_row_groups, split_holdout

EXPECTED_IDS = np.tile(np.arange(60), 6)
DISTINCT_ROWS = np.random.default_rng(0).normal(size=(60, 4))


def make_mixed_columns(x):
    return {
        "text": [f"{value:.6f}" if value > -1 else None for value in x[:, 0]],
        "number": np.where(x[:, 1] > 1, np.nan, x[:, 1]),
        "date": (1e6 * x[:, 2]).astype(int).astype("datetime64[ms]"),
    }


CONVERTERS = {
    "array": lambda x: x,
    "float32": lambda x: np.asfortranarray(x, np.float32),
    "integers": lambda x: (1000 * x).astype(int),
    "one column": lambda x: x[:, :1],
    "images": lambda x: x.reshape(-1, 2, 2),
    "list": lambda x: x.tolist(),
    "nan": lambda x: np.where(x > 1, np.nan, x),
    "strings": lambda x: x.astype(str),
    "documents": lambda x: [f"document {row}" for row in x],
    "text column": lambda x: pd.DataFrame({"text": [f"document {row}" for row in x]}),
    "amounts": lambda x: (1e5 * x[:, :1]).astype(int),
    "dicts": lambda x: [{"value": value} for value in x[:, 0].tolist()],
    "ragged": lambda x: [row[: 2 + (row[0] > 0)] for row in x],
    "pandas": lambda x: pd.DataFrame(make_mixed_columns(x)),
    "pandas nullable": lambda x: pd.DataFrame(make_mixed_columns(x)).convert_dtypes(),
    "polars": lambda x: pl.DataFrame(make_mixed_columns(x)),
    "polars struct": lambda x: pl.DataFrame(x).select(pl.struct(pl.all())),
    "sparse": lambda x: sparse.coo_array(np.where(x > -1, x, 0)),
}


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_copies_share_an_id_in_every_container(convert):
    assert find_row_groups(convert(DISTINCT_ROWS)) is None
    np.testing.assert_equal(find_row_groups(convert(DISTINCT_ROWS[EXPECTED_IDS])), EXPECTED_IDS)


def test_signed_zeros_and_nans_are_equal():
    x = np.vstack([DISTINCT_ROWS, [0.0, np.nan, 1, 1], [-0.0, -np.nan, 1, 1]])
    assert find_row_groups(x)[-2:].tolist() == [60, 60]


@pytest.mark.parametrize("row_count, column_count", [(40, 2), (300, 5), (1000, 8), (3000, 12)])
def test_chance_repeats_of_binary_rows_are_independent(row_count, column_count):
    x = np.random.default_rng(0).random((row_count, column_count)) < 0.4
    for table in (x, (x - 0.4) / 0.49, pd.DataFrame(np.where(x, "yes", "no")), sparse.csr_array(x)):
        assert find_row_groups(table) is None


def test_chance_repeats_of_one_hot_rows_are_independent():
    x = np.eye(5)[np.random.default_rng(0).integers(5, size=(500, 3))].reshape(500, -1)
    for table in (x, (x - 0.2) / 0.4, sparse.csr_array(x)):
        assert find_row_groups(table) is None


@pytest.mark.parametrize("column_count", [9, 12, 30])
def test_copies_of_binary_rows_are_grouped(column_count):
    x = np.random.default_rng(0).integers(2, size=(60, column_count))[EXPECTED_IDS]
    group_ids = find_row_groups(x)
    np.testing.assert_equal(group_ids[:, None] == group_ids, (x[:, None] == x).all(axis=2))


@pytest.mark.parametrize("seed", range(20))
def test_groups_and_copies_merge_into_connected_components(seed):
    copy_ids, groups = np.random.default_rng(seed).integers(60, size=(2, 70))
    adjacency = (copy_ids[:, None] == copy_ids) | (groups[:, None] == groups)
    actual = find_row_groups(DISTINCT_ROWS[copy_ids], groups.astype(str))
    np.testing.assert_equal(actual, connected_components(adjacency)[1])


@pytest.mark.parametrize(
    "groups, message",
    [([1, 2], r"shape \(60,\)"), (["a"] * 59 + [np.nan], "missing in row 59")],
)
def test_invalid_groups_raise(groups, message):
    with pytest.raises(ValueError, match=message):
        find_row_groups(DISTINCT_ROWS, groups)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 30), min_size=5, max_size=40),
    class_count=st.integers(1, 6),
    fraction=st.floats(0.01, 0.99),
)
def test_splits_never_separate_a_group(sizes, class_count, fraction):
    group_ids = np.repeat(np.arange(len(sizes)), sizes)
    labels = np.random.default_rng(0).integers(class_count, size=len(group_ids))
    folds = assign_folds(labels, group_ids, 5, 0)
    assert set(folds) == set(range(5))
    assert len(set(zip(group_ids, folds, strict=True))) == len(sizes)
    train, validation = split_holdout(labels, group_ids, fraction, 0)
    assert len(train) and len(validation)
    assert sorted([*train, *validation]) == list(range(len(group_ids)))
    assert set(group_ids[train]).isdisjoint(group_ids[validation])


def test_splits_are_stratified():
    labels = np.where(EXPECTED_IDS < 10, "rare", "common")
    folds = assign_folds(labels, EXPECTED_IDS, 5, 0)
    assert np.bincount(folds).tolist() == [72] * 5
    assert np.bincount(folds[labels == "rare"]).tolist() == [12] * 5
    _, validation = split_holdout(labels, EXPECTED_IDS, 0.2, 0)
    assert (len(validation), np.sum(labels[validation] == "rare")) == (72, 12)


def test_too_few_groups_raise():
    with pytest.raises(ValueError, match="at least 5 independent groups of rows, got 3"):
        assign_folds(None, np.arange(9) % 3, 5, 0)
