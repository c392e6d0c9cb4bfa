"""Text columns are categories, numbers or an error, whichever library holds the table."""

import io
from datetime import date, datetime, time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tinygrad_ml.estimators import DecisionTree, GaussianBayes, MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

AMOUNTS = np.arange(60) * 37 + 400
DATES = [datetime(2021, 1, 1) + timedelta(days=3 * index) for index in range(60)]
LABELS = np.arange(60) >= 30

TABLE_FACTORIES = {
    "pandas": lambda cells: pd.DataFrame({"c": cells}),
    "polars": lambda cells: pl.DataFrame({"c": cells}),
    "numpy": lambda cells: np.array(cells, dtype=object)[:, None],
    "list": lambda cells: [[cell] for cell in cells],
}


@pytest.fixture(params=TABLE_FACTORIES)
def make_table(request):
    return TABLE_FACTORIES[request.param]


@pytest.fixture(params=["tree", "network"])
def model(request):
    if request.param == "tree":
        return DecisionTree(None)
    return MLPClassifier((), solver="lbfgs", max_iter=20, random_state=0)


def get_error_message(function, *arguments):
    with pytest.raises(ValueError) as caught:
        function(*arguments)
    return str(caught.value)


def run_conversions(message, make_table, cells, **names):
    """Return the table that each line of code in `message` makes of `cells`."""
    tables = []
    for line in message.splitlines():
        if line.startswith("    "):
            namespace = {"X": make_table(cells), "pd": pd, "pl": pl, **names}
            exec(line.strip(), namespace)
            tables.append(namespace["X"])
    return tables


def encode_column(table):
    column = DecisionTree().fit(table, np.arange(len(table)) % 2).columns_[0]
    assert column.categories is None
    return column.encode(table[table.columns[0]])


NUMBER_FORMATS = {
    "digits": (str, 1),
    "quoted": ('"{}"'.format, 1),
    "decimal comma": (lambda n: f"{n / 10}".replace(".", ","), 0.1),
    "dollars": ("${:,}".format, 1),
    "accounting": (lambda n: f"(${n:,}.00)", -1),
    "unicode minus": ("−{}".format, -1),
    "euros": (lambda n: f"{n:,} €".replace(",", ".").replace(" €", ",00 €"), 1),
    "spaced thousands": (lambda n: f"{n:,}".replace(",", "\u202f"), 1),
    "apostrophes": (lambda n: f"CHF {n:,}".replace(",", "'"), 1),
    "currency code": ("EUR {}".format, 1),
    "rupees": ("Rs. {}".format, 1),
    "minutes": ("{} minutes".format, 1),
    "square metres": ("{} m2".format, 1),
    "attached unit": ("{}kg".format, 1),
    "percent": (lambda n: f"{n / 100}%", 0.01),
}


@pytest.mark.parametrize("name", NUMBER_FORMATS)
def test_error_for_numeric_text_has_working_conversion(name, make_table):
    format_number, factor = NUMBER_FORMATS[name]
    cells = [*map(format_number, AMOUNTS.tolist()), None]
    message = get_error_message(DecisionTree().fit, make_table(cells), [*LABELS, True])
    assert "Column 'c'" in message or "Column 'x0'" in message
    tables = run_conversions(message, make_table, cells)
    np.testing.assert_allclose(encode_column(tables[0]), [*AMOUNTS * factor, np.nan])


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%d %b %Y", "%B %d, %Y", "%d.%m.%Y", "%m/%d/%Y", "%Y/%m/%d", "%d-%b-%y"),
        *("%A, %d %B %Y", "%a, %d %b %Y %H:%M:%S GMT"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S+00:00", "%m/%d/%Y %I:%M %p", "%a, %d %b %Y"),
    ],
)
def test_error_for_date_text_has_working_conversion(date_format, make_table):
    cells = [*(each.strftime(date_format) for each in DATES), None, "unknown"]
    message = get_error_message(DecisionTree().fit, make_table(cells), [*LABELS, True, True])
    table = run_conversions(message, make_table, cells)[0]
    expected = [(each - datetime(1970, 1, 1)).total_seconds() for each in DATES]
    np.testing.assert_array_equal(encode_column(table), [*expected, np.nan, np.nan])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,200", "2,400", "3,600"], [1200, 1.2]),
        (["02/01/1970", "03/01/1970", "04/01/1970"], [86400, 31 * 86400]),
    ],
)
def test_ambiguous_text_gets_one_conversion_per_convention(cells, expected, make_table):
    message = get_error_message(DecisionTree().fit, make_table(cells), [0, 1, 1])
    tables = run_conversions(message, make_table, cells)
    assert [encode_column(table)[0] for table in tables] == expected


def test_conversion_makes_words_among_decimals_missing(make_table, model):
    cells = [*map(str, AMOUNTS / 8), *["unknown"] * 40]
    message = get_error_message(model.fit, make_table(cells), np.arange(100) % 2)
    assert "'unknown'" in message
    (table,) = run_conversions(message, make_table, cells)
    np.testing.assert_array_equal(encode_column(table), [*AMOUNTS / 8, *[np.nan] * 40])


def test_conversion_of_clock_times_keeps_their_differences(make_table):
    cells = [f"{index // 6}:{index % 6}0" for index in range(60)]
    message = get_error_message(DecisionTree().fit, make_table(cells), LABELS)
    (table,) = run_conversions(message, make_table, cells)
    assert (np.diff(encode_column(table)) == 600).all()


@pytest.mark.parametrize(
    "formats",
    [
        *(["{} g", "{} kg"], ["{}", "{}k"], ["${}", "€{}"], ["{}h 5min"], ["{} 1/2"], ["pH {}.5"]),
        *(
            ["12 März {}"],
            ["{}年3月12日"],
            ["Fri Mar 12 10:00:00 {}"],
            ["{}-Q1"],
            ["１{}"],
            ["{}", "{}-"],
            ["${}/month"],
            ["RM{}.00"],
        ),
    ],
    ids=str,
)
def test_mixed_units_and_rare_formats_ask_for_a_parser(formats, make_table):
    cells = [formats[index % len(formats)].format(1950 + index) for index in range(60)]
    message = get_error_message(DecisionTree().fit, make_table(cells), LABELS)
    (table,) = run_conversions(message, make_table, cells, parse=cells.index)
    np.testing.assert_array_equal(encode_column(table), np.arange(60))


def test_declaration_in_error_makes_column_categorical(make_table, model):
    table = make_table(["$5", "$10", "$15"] * 20)
    labels = [0, 1, 0] * 20
    declaration = get_error_message(model.fit, table, labels).rpartition("pass ")[2].rstrip(".")
    model.set_params(**eval(f"dict({declaration})"))
    assert model.fit(table, labels).score(table, labels) == 1


@pytest.mark.parametrize(
    "categories",
    [
        ["S", "M", "L", "2XL", "3XL"],
        ["1", "2", "3", "4+"],
        ["1st", "2nd", "3rd"],
        ["36 months", "60 months"],
        [f"{count} stars" for count in range(1, 6)],
        ["<$10k", "$10k-$50k", "$50k+"],
        [f"{age}-{age + 4}" for age in range(0, 90, 5)],
        [f"{10115 + 997 * index}" for index in range(40)],
        [f"{1001 + 97 * index:05}" for index in range(99)],
        [f"{10 + index}-{950 - index}" for index in range(40)],
        [f"{1012 + index} {chr(65 + index % 26)}B" for index in range(40)],
        [f"SW{index} 1AA" for index in range(40)],
        [f"E{10 + index}.9" for index in range(40)],
        [f"person {index}" for index in range(40)],
        [f"1.2.{index}" for index in range(40)],
    ],
    ids=lambda categories: categories[-1],
)
def test_real_categories_stay_categories(categories, make_table, model):
    table, labels = make_table(categories * 4), list(np.arange(len(categories)) % 2) * 4
    assert model.fit(table, labels).score(table, labels) == 1


def test_zero_padded_codes_stay_categories_in_text_array_and_beside_na_text():
    for table in (np.array([["01"], ["02"], ["10"]]), [["01"], ["02"], ["10"], ["?"]]):
        tree = DecisionTree().fit(table, np.arange(len(table)) % 2)
        assert tree.columns_[0].categories[:3] == ["01", "02", "10"]


CSV_READERS = {
    "pandas": lambda text: pd.read_csv(io.StringIO(text)),
    "nullable": lambda text: pd.read_csv(io.StringIO(text), dtype_backend="numpy_nullable"),
    "polars": lambda text: pl.read_csv(text.encode(), null_values="NA", try_parse_dates=True),
}


@pytest.mark.parametrize("reader", CSV_READERS)
@pytest.mark.parametrize(
    "categories",
    [
        ["1", "2", "3", "4+"],
        ["01", "02", "10", "2A"],
        ["1.0", "2.50", "1e3", "other"],
        ["TRUE", "false", "maybe"],
        ["2021-03-12", "2021-03-13T10:00:00", "never", "later"],
        ["90071992547409931", "90071992547509932", "none yet"],
    ],
    ids=str,
)
def test_prediction_does_not_depend_on_other_rows(categories, reader, model):
    frame = pd.DataFrame({"c": categories * 5})
    expected = model.fit(frame, list(range(len(categories))) * 5).predict_proba(frame)
    for index, category in enumerate(categories):
        for others in ([], ["NA"], ["7.5"], ["word"], categories[:2]):
            table = CSV_READERS[reader]("\n".join(["c", category, *others]))
            np.testing.assert_allclose(model.predict_proba(table)[0], expected[index])


@pytest.mark.parametrize("cells", [["1", "2.0", " 3"], np.float32([1, 2, 3]), [b"1", b"2", b"3"]])
def test_numeric_categories_match_any_spelling(cells, model):
    model.set_params(categorical_features=[0]).fit([[1], [2], [3]] * 5, list("abc") * 5)
    assert model.predict([[cell] for cell in cells]).tolist() == list("abc")


@pytest.mark.parametrize("seed", range(10))
def test_random_subset_of_a_csv_file_predicts_as_the_whole_file(seed, model):
    generator = np.random.default_rng(seed)
    pools = (["1", "02", "3.5", "4+", "NA"], ["true", "FALSE", "maybe", "NA"], ["1", "2.5", "?"])
    lines = np.array([",".join(map(generator.choice, pools)) for _ in range(60)])

    def read_lines(reader, selected):
        return CSV_READERS[reader]("\n".join(["a,b,c", *selected]))

    frame = read_lines("pandas", lines)
    expected = model.fit(frame, generator.integers(2, size=60)).predict_proba(frame)
    for reader in CSV_READERS:
        rows = generator.choice(60, 2)
        actual = model.predict_proba(read_lines(reader, lines[rows]))
        np.testing.assert_allclose(actual, expected[rows])


def test_round_amounts_are_not_postcodes():
    with pytest.raises(ValueError, match="Column 2020 looks like numbers"):
        cells = [str(10000 + 500 * index) for index in range(30)] * 4
        DecisionTree().fit(pd.DataFrame({2020: cells}), [0, 1] * 60)


def test_lazy_frame_asks_for_collect():
    with pytest.raises(ValueError, match=r"Pass X.collect\(\)"):
        DecisionTree().fit(pl.LazyFrame({"c": [1, 2]}), [0, 1])


def test_number_and_its_text_are_one_category():
    tree = DecisionTree().fit([[1], ["1"], [2.0], ["2"], ["4+"]], list("aabbc"))
    assert tree.columns_[0].categories == ["1", "2", "4+"]


@pytest.mark.parametrize(
    "spelling", ["CAFÉ BAR", " café  bar", "café bar.", "cafe\u0301 bar", "ｃafé bar"]
)
def test_spellings_of_a_category_are_merged(spelling):
    tree = DecisionTree().fit([["café bar"], ["café bar"], [spelling], ["pub"]], [0, 0, 0, 1])
    assert tree.columns_[0].categories == ["café bar", "pub"]
    assert tree.predict_proba([[spelling]]).tolist() == [[1, 0]]


@pytest.mark.parametrize("categories", [["A", "a"], ["AABB", "AaBb", "aabb"]])
def test_significant_case_is_kept(categories):
    tree = DecisionTree().fit([[each] for each in categories * 5], categories * 5)
    assert tree.predict([[f" {each}"] for each in categories]).tolist() == categories


def test_date_categories_match_in_any_unit(model):
    frame = pd.DataFrame({"c": DATES[:3] * 5})
    model.set_params(categorical_features="c").fit(frame.astype("M8[ns]"), list("abc") * 5)
    for table in (frame.astype("M8[s]"), pl.DataFrame({"c": [each.date() for each in DATES[:3]]})):
        assert model.predict(table)[:3].tolist() == list("abc")


VERSIONS = ["1.1", "1.10", "1.2"] * 5
VERSION_FRAMES = [
    pl.DataFrame({"c": VERSIONS}, schema={"c": pl.Enum(VERSIONS[:3])}),
    pl.DataFrame({"c": VERSIONS}, schema={"c": pl.Categorical}),
    pd.DataFrame({"c": VERSIONS}, dtype="category"),
]


@pytest.mark.parametrize("frame", VERSION_FRAMES)
def test_categorical_dtype_keeps_equal_numbers_apart(frame, model):
    assert model.fit(frame, list("abc") * 5).predict(frame).tolist() == list("abc") * 5
    assert model.predict(pd.DataFrame({"c": [1.2]})).tolist() == ["c"]
    with pytest.raises(ValueError, match=r"'c' holds 1.1, .*\['1.1', '1.10'\].*dtype="):
        model.predict(pd.DataFrame({"c": [1.1]}))


def test_undeclared_versions_raise(make_table):
    with pytest.raises(ValueError, match="'1.1' and '1.10', which are equal as numbers"):
        DecisionTree().fit(make_table(VERSIONS), list("abc") * 5)


@pytest.mark.parametrize("numeric_model", [GaussianBayes(), MLPRegressor(preprocess=False)])
def test_numeric_models_reject_text_categories_and_dates(numeric_model):
    for frame in VERSION_FRAMES:
        with pytest.raises(ValueError, match="column 'c' holds the category '1.1'"):
            numeric_model.fit(frame, [0, 1, 2] * 5)
    for table in (pd.DataFrame({"c": DATES}), pl.DataFrame({"n": AMOUNTS, "c": DATES})):
        with pytest.raises(TypeError, match="column 'c' holds dates"):
            numeric_model.fit(table, LABELS)


def test_numeric_model_and_prediction_print_working_conversion(make_table):
    cells = [f"EUR {amount}" for amount in AMOUNTS]
    tree = DecisionTree().fit(make_table(AMOUNTS.tolist()), LABELS)
    for message in (
        get_error_message(GaussianBayes().fit, make_table(cells), LABELS),
        get_error_message(tree.predict, make_table(cells)),
    ):
        (table,) = run_conversions(message, make_table, cells)
        assert tree.score(table, LABELS) == 1


def test_column_of_only_unseen_categories_raises(make_table, model):
    model.fit(make_table(["yes", "no", "?"] * 20), [0, 1, 1] * 20)
    with pytest.raises(ValueError, match="none of its training categories.*40 rows.*'Y', 'N'"):
        model.predict(make_table(["Y", "N", "?", None] * 20))
    expected = model.predict_proba(make_table([None] * 40))
    np.testing.assert_array_equal(model.predict_proba(make_table(["Y", "N"])), expected[:2])


def test_identifiers_and_constants_may_all_be_unseen(model):
    frame = pd.DataFrame({"name": [f"p{index}" for index in range(60)], "set": "a", "n": AMOUNTS})
    new_frame = frame.assign(name=frame["name"] + "x", set="b")
    assert model.fit(frame, LABELS).score(new_frame, LABELS) > 0.9


def test_text_column_without_values_accepts_text_later(model):
    frame = pd.DataFrame({"note": pd.Series([None] * 60, dtype=str), "n": AMOUNTS})
    expected = model.fit(frame, LABELS).predict_proba(frame)
    np.testing.assert_array_equal(model.predict_proba(frame.assign(note="late")), expected)


@pytest.mark.parametrize(
    "cells",
    [[time(10, minute) for minute in range(60)], [*map(datetime.date, DATES[:-1]), "?"]],
    ids=[time.__name__, date.__name__],
)
def test_time_objects_are_ordered(cells):
    tree = DecisionTree().fit([[cell] for cell in cells], LABELS)
    assert tree.get_n_leaves() == 2 and "<=" in tree.rules()
