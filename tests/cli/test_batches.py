"""A file that is read in pieces gives what it gives whole, and the command starts at once."""

import csv
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import mmstats
from mmstats.cli import formats, main, sheets
from mmstats.cli.sheets import Format

RNG = np.random.default_rng(0)
TRAIN = pd.DataFrame(
    {"x": RNG.normal(size=200), "day": pd.date_range("2024-01-01", periods=200), "g": ["a", "b"] * 100}
)
TRAIN["y"] = TRAIN.x + TRAIN.day.dt.month + (TRAIN.g == "a") + RNG.normal(size=200)
MODEL = mmstats.fit("y ~ x + day.dt.month + g", TRAIN)
PLAIN = "1,234;01/02/2024;a;\n" * 12


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sheets, "BATCH_SIZE", 50)
    monkeypatch.setattr(formats, "_PARQUET_ROWS", 70)
    MODEL.save("model.json")

    def run(body, *flags, name="new.csv"):
        if body is not None:
            Path(name).write_bytes(("Loans\nx;day;g;\n" + body).encode("latin-1"))
        return main(["predict", "model.json", name, *flags]), *capsys.readouterr()

    return run


def test_a_late_row_settles_the_decimal_mark_and_the_order_of_dates(predict):
    status, out, err = predict(PLAIN + ";;;\n\n0,5;13/02/2024;b;\n;01/02/2024;a;\n;;;\n")
    new = pd.DataFrame(
        {"x": [1.234] * 12 + [0.5, np.nan], "day": pd.Timestamp("2024-02-01"), "g": [*"a" * 12, *"ba"]}
    )
    found = pd.read_csv(io.StringIO(out), sep=";", decimal=",")
    assert status == 0 and found.columns.tolist() == ["x", "day", "g", "prediction"]
    np.testing.assert_allclose(found.prediction, MODEL.predict(new))
    assert "1 line above the header and 3 empty rows" in err and "1 row, the first at line 18" in err


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ("0,5;13/02/2024;c;\n", "the value 'c' (1 row)"),
        ("0,5;13/02/2024;a;\n0.5;13/02/2024;a;\n", "Line 16: '0.5'"),
        ("0,5;13/02/2024;a;\n0,5;02/13/2024;a;\n", "Line 15: '13/02/2024'"),
        ("0,5;13/02/2024;a;\nTotal;;;\n" + ";;;\n" * 30, "Line 16 starts with 'Total'"),
        ("x;day;g;\n" + PLAIN, "Line 15 repeats the header"),
        ("0,5;13/02/2024;é;\n", "Line 15 is not utf-8"),
        ('0,5;13/02/2024;"a;\n' + PLAIN, "Line 15 cannot be read as CSV"),
        ("1,234;13/02/2024;a;\n", "could be 1.234 or 1234"),
    ],
)
def test_a_late_fault_is_named_and_nothing_is_written(predict, last, words):
    status, out, err = predict(PLAIN + last)
    assert (status, out) == (1, "") and words in err
    assert predict(None, "-o", "out.csv")[0] == 1 and not Path("out.csv").exists()


def test_each_kind_of_output_has_every_row_once(predict):
    whole = pd.read_csv(io.StringIO(predict(PLAIN + "0,5;13/02/2024;b;late\n")[1]), sep=";", decimal=",")
    assert predict(None, "-o", "out.csv.gz")[0] == predict(None, "-o", "out.parquet")[0] == 0
    assert whole.shape == (13, 5) and whole.iloc[-1, 3] == "late"
    assert pd.read_csv("out.csv.gz", sep=";", decimal=",").equals(whole)
    np.testing.assert_allclose(pd.read_parquet("out.parquet").prediction, whole.prediction)


def test_parquet_keeps_types_that_its_first_rows_do_not_show(predict):
    names = pa.array(["first"] * 70 + [f"name {number}" for number in range(130)]).dictionary_encode()
    table = (
        pa.Table.from_pandas(TRAIN)
        .append_column("tags", pa.array([None] * 199 + [[1, 2]]))
        .append_column("name", names)
    )
    parquet.write_table(table, "new.parquet", row_group_size=70)
    assert predict(None, "-o", "out.parquet", name="new.parquet")[0] == 0
    found = parquet.read_table("out.parquet")
    assert found.drop_columns("prediction").to_pylist() == table.to_pylist()
    np.testing.assert_allclose(pd.read_parquet("out.parquet").prediction, MODEL.predict(TRAIN))


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.text('ab ,"\n\ré'), min_size=1, max_size=8), st.integers(1, 30))
def test_a_cell_may_span_batches(monkeypatch, notes, size):
    monkeypatch.setattr(sheets, "BATCH_SIZE", size)
    rows, text = [[str(at), note] for at, note in enumerate(notes)], io.StringIO(newline="")
    csv.writer(text).writerows([["x", "note"], *rows])
    sheet = sheets.Delimited(
        io.BytesIO(text.getvalue().encode()), Format(delimiter=","), ["x", "note"]
    ).sheet()
    assert sheet.cells.to_numpy().tolist() == rows


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_help_imports_nothing_slow():
    done = python(
        "import atexit, sys; atexit.register(lambda: print('numpy' in sys.modules));"
        "from mmstats.cli import main; main(['fit', '--help'])"
    )
    assert "--groups" in done.stdout and done.stdout.endswith("False\n")


def test_an_interrupt_during_the_imports_prints_nothing():
    done = python(
        "import signal, sys; sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'pandas' "
        "and signal.raise_signal(signal.SIGINT)); from mmstats.cli import main; sys.exit(main(['sql', "
        "'m.json']))"
    )
    assert (done.returncode, done.stderr) == (130, "")
