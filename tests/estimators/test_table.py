import numpy as np
import pandas as pd
import pytest

from tinygrad_ml.estimators import DecisionTree

COLOURS = ["red"] * 6 + ["green"] * 3 + ["blue"] * 3 + [None]
SIZES = [1, 2, 3, 7, 8, 9, 1, 5, 9, 2, 8, None, 4]
Y = list("aaabbbcccdddd")
FRAME = pd.DataFrame({"colour": COLOURS, "size": SIZES})


@pytest.mark.parametrize(
    "x",
    [
        list(zip(COLOURS, SIZES, strict=True)),
        FRAME.to_numpy(),
        FRAME.astype(object),
        FRAME.convert_dtypes(),
        FRAME.astype({"size": str}),
        FRAME.astype({"colour": "category", "size": "float32"}),
    ],
    ids=["tuples", "object array", "object frame", "nullable", "decimals as text", "category"],
)
def test_every_form_of_a_table_gives_the_same_tree(x):
    expected, tree = DecisionTree().fit(FRAME, Y), DecisionTree().fit(x, Y)
    assert tree.rules(feature_names=FRAME.columns) == expected.rules()
    np.testing.assert_array_equal(tree.predict_proba(x), expected.predict_proba(FRAME))


def test_numbers_in_an_array_of_text_stay_numbers():
    x = np.array([["red", 1], ["red", 2], ["red", 10], ["red", 11]])
    assert DecisionTree().fit(x, [0, 0, 1, 1]).predict([["red", 3], ["red", 9]]).tolist() == [0, 1]


def test_an_unseen_category_counts_as_missing():
    tree = DecisionTree().fit([["x"]] * 6 + [["y"]] * 2, [0] * 6 + [1] * 2)
    for cell in ("z", None, np.nan, pd.NA):
        assert tree.predict_proba([[cell]]).tolist() == [[0.75, 0.25]]


def test_categories_match_by_value_not_by_code():
    train = pd.DataFrame({"floor": pd.Categorical([1, 2, 3] * 4, categories=[3, 1, 2])})
    tree = DecisionTree().fit(train, list("abc") * 4)
    assert tree.predict(pd.DataFrame({"floor": [3.0, 2.0]})).tolist() == ["c", "b"]


@pytest.mark.parametrize("declared", [["floor"], "floor", [0], np.array([True])])
def test_declared_categories(declared):
    tree = DecisionTree(categorical_features=declared)
    tree.fit(pd.DataFrame({"floor": [1, 2, 10] * 4}), list("aba") * 4)
    assert tree.get_depth() == 1 and "if floor = 10 then a" in tree.rules()


def test_empty_and_constant_columns_are_ignored():
    x = FRAME.assign(empty=np.nan, blank=None, constant="same")
    assert DecisionTree().fit(x, Y).rules() == DecisionTree().fit(FRAME, Y).rules()
    assert DecisionTree().fit(x[["empty", "constant"]], Y).get_n_leaves() == 1


@pytest.mark.parametrize("mark", ["?", "", " ", "N/A", "-", "null"])
@pytest.mark.parametrize("kind", [pd.DataFrame, np.array])
@pytest.mark.filterwarnings("error")
def test_na_text_among_numbers_is_missing(mark, kind):
    sizes = [[mark if size is None else str(size)] for size in SIZES]
    clean = FRAME[["size"]].to_numpy()
    expected, tree = DecisionTree().fit(clean, Y), DecisionTree().fit(kind(sizes), Y)
    assert "<=" in tree.rules() and tree.rules() == expected.rules()
    np.testing.assert_array_equal(expected.predict_proba(kind(sizes)), tree.predict_proba(clean))


def test_na_text_among_words_is_a_category():
    tree = DecisionTree().fit([["yes"], ["no"], ["?"]] * 4, list("abc") * 4)
    assert "if x0 = ? then c" in tree.rules()


@pytest.mark.parametrize("form", ["{}", "{},5", "$1,2{}", "{} %", "{} kg", "20{}-03-01T10:00"])
def test_quantities_written_as_text_raise(form):
    x = pd.DataFrame({"power": [form.format(number) for number in range(10, 50)]})
    with pytest.raises(ValueError, match="'power' looks like numbers or dates"):
        DecisionTree().fit(x, [0, 1] * 20)


@pytest.mark.filterwarnings("error")
def test_names_and_declared_codes_are_accepted():
    x = pd.DataFrame({"name": [f"p{n}" for n in range(40)], "zip": [f"0{n}" for n in range(40)]})
    DecisionTree(categorical_features="zip").fit(x, [0, 1] * 20)


def test_an_unseen_spelling_finds_its_category():
    tree = DecisionTree().fit([["red"], ["a"], ["A"]] * 4, list("xyz") * 4)
    assert tree.predict([[" RED"], ["a"], ["A"]]).tolist() == ["x", "y", "z"]


@pytest.mark.parametrize("x", [FRAME.to_dict("records"), FRAME.to_dict("list"), FRAME.to_records()])
def test_records_raise_short_error(x):
    with pytest.raises(ValueError, match=r"Pass pandas.DataFrame\(X\)"):
        DecisionTree().fit(x, Y)


def test_error_names_invalid_cell():
    with pytest.raises(ValueError, match="'size' held numbers.*'big'"):
        DecisionTree().fit(FRAME, Y).predict(FRAME.assign(size="big"))
    with pytest.raises(ValueError, match="'size' held numbers.*datetime"):
        DecisionTree().fit(FRAME, Y).predict(FRAME.assign(size=pd.Timestamp("2020-01-01")))
    with pytest.raises(ValueError, match="'month' has dtype period"):
        DecisionTree().fit(FRAME.assign(month=pd.Period("2020-01")), Y)


DAYS = pd.Series(pd.to_datetime(["2020-01-01", "2020-01-02", None, "2020-03-01", "2020-03-02"] * 3))
SEASONS = ["winter", "winter", "winter", "spring", "spring"] * 3


@pytest.mark.parametrize(
    "days",
    [
        DAYS,
        DAYS.astype("datetime64[ns]"),
        DAYS.dt.date,
        DAYS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_dates_are_ordered_whatever_their_form(days):
    tree = DecisionTree().fit(days.to_frame("day"), SEASONS)
    assert tree.rules().startswith("if day <= 2020-01-31 ")
    unseen = pd.DataFrame({"day": pd.to_datetime(["2019-12-24", "2020-04-01"])})
    assert tree.predict(unseen).tolist() == ["winter", "spring"]
    with pytest.raises(ValueError, match="'day' held dates.*20200101"):
        tree.predict(pd.DataFrame({"day": [20200101]}))


def test_durations():
    tree = DecisionTree().fit((DAYS - DAYS[0]).to_frame("age"), SEASONS)
    assert tree.rules().startswith("if age <= 30 days")


def test_a_category_read_once_as_text_and_once_as_a_number():
    tree = DecisionTree().fit(pd.DataFrame({"deck": ["1", "2", "top"] * 4}), list("abc") * 4)
    assert tree.predict(pd.DataFrame({"deck": [2, 1]})).tolist() == ["b", "a"]


def test_nan_in_an_array_of_text_is_missing():
    tree = DecisionTree().fit(np.array([["a"], ["b"], [np.nan]]), [0, 1, 1])
    assert tree.columns_[0].categories == ["a", "b"]
