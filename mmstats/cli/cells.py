"""One column of text: what kind of thing it holds, and its cells as labels or truth values.

Numbers that pyarrow parses, once it is settled which mark is the decimal one.

Dates that pandas parses, once it is settled whether the day or the month comes first.
"""

import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mmstats.arrays import Floats, Ints
from mmstats.cli.sheets import TEXT, Format, folded
from mmstats.errors import DataError
from mmstats.runtime.lazy import cached_property

CURRENCIES = "$€£¥₽₹"
OTHER_MARK = {".": ",", ",": "."}
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]{0,6}[.]?"
_DAY = r"\d{1,4}(?:st|nd|rd|th)?"
_BEFORE_LAST = rf"{_DAY}[-/.] ?\d\d?[-/.] ?|{_DAY}[-/. ]*{_MONTH}[-/, ]*|{_MONTH}[- ]{_DAY}[-, ]+"
DATE = rf"(?:{_BEFORE_LAST})\d{{1,4}}(?:,?[ T].*)?"
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>")
# These may stand for a missing value or for zero.
_DOUBTFUL = ("-", "--", "–", "—", ".", "?", "missing", "unknown")
# Up to this many whole numbers among words, such as 1, 2, 3+, are codes rather than spoilt measurements.
_FEW_CODES = 10
# So many cells at the top show what sort of number the rest of a column is likely to hold.
_FIRST_CELLS = 1000
_SPACES = " '’\u00a0\u202f"
_DECORATED = rf"[-+−(]*(?:[{CURRENCIES}] ?)?[-−(]?[0-9][0-9.,{_SPACES}]*[%{CURRENCIES})-]?"
# Such as 12.5 kg, USD 5.20 or R$5.20. Whole numbers, as in 36 months, are as likely to be labels.
_FRACTION = r"-?\d+(?:[.,]\d{3})*[.,]\d+"
_WITH_UNIT = rf"(?:{_FRACTION} ?[A-Za-zµ°/²³]{{1,6}}|-?(?:[A-Z]{{3}} |[A-Z]{{1,2}}\$ ?){_FRACTION})"
_TRUTH = {"true": True, "false": False}


def _numeral(mark: str) -> str:
    """A number or an amount. Brackets mean a minus only in money: elsewhere (1) may be a code."""
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{OTHER_MARK[mark]}{_SPACES}][0-9]{{3}})+"
    size, sign = rf"(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)", "[-+−]?"
    unit = rf"[{_SPACES}]*[{CURRENCIES}][{_SPACES}]*"
    money = rf"(?:{unit}{size}|{size}{unit})"
    return rf"(?:{sign}(?:{size}(?:[eE]{sign}[0-9]+)?|{money})|\({money}\)|{unit}(?:{sign}{size}|\({size}\)))"


def _firsts(codes: Ints) -> Ints:
    """Where each code first appears, given that they are numbered in that order."""
    return np.maximum.accumulate(codes).searchsorted(np.arange(codes.max() + 1, dtype=codes.dtype))


@dataclass(frozen=True, eq=False)
class Column:
    """Cells are judged in small sets, `values` or `examples`, each under the first line that has it.

    If it is ``fitted``, a model has settled its type.
    """

    name: str
    cells: pd.Series
    form: Format
    fitted: bool = False

    @property
    def or_as_labels(self) -> str:
        """The last of the remedies for a bad cell, which only a fit has."""
        return "" if self.fitted else f", or pass --text {shlex.quote(self.name)} if the column holds labels"

    @cached_property
    def text(self) -> pd.Series:
        """The cells without the spaces around them, and missing where the user says so."""
        text = self.cells.str.strip()
        text = text.mask(text.isin(self.form.missing), "") if self.form.missing else text
        # Most columns are clean, and need not be held twice.
        return self.cells if text.equals(self.cells) else text

    @cached_property
    def _coded(self) -> tuple[Ints, pd.Series]:
        codes, distinct = pd.factorize(self.text)
        # An accent is the same whether it is typed with its letter or after it.
        same, distinct = pd.factorize(pd.Series(distinct.array).str.normalize("NFC").replace("", None))
        return same[codes], pd.Series(distinct.array, self.cells.index[_firsts(same[codes])], TEXT)

    @property
    def values(self) -> pd.Series:
        """The distinct cells that are not empty."""
        return self._coded[1]

    @cached_property
    def _top(self) -> "Column":
        return replace(self, cells=self.cells.iloc[:_FIRST_CELLS])

    @cached_property
    def decimals(self) -> Floats | None:
        """The numbers of a long column, if its top shows a decimal point and no cell is other than a bare
        number or a gap. The rest can then raise no doubt that the top does not."""
        if len(self.cells) <= _FIRST_CELLS or self._top.shows(".").empty:
            return None
        gaps = [*self._top.gaps, *self.form.missing]
        cells = self.cells.mask(self.cells.isin(gaps)) if gaps else self.cells
        try:
            numbers = pa.table({self.name: cells})[0].cast(pa.float64())
        except pa.ArrowInvalid:
            return None
        values = np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in numbers.chunks])
        # Arrow also reads words such as inf.
        return values if np.count_nonzero(np.isfinite(values)) == len(values) - numbers.null_count else None

    @cached_property
    def shapes(self) -> pd.Series:
        """One cell of each shape that matters, such as -99.99. A million measurements have only a few."""
        if self.decimals is not None:
            return self._top.shapes
        text = pa.table({self.name: self.text})[0].combine_chunks()
        valid, offsets, characters = text.buffers()
        typed = np.frombuffer(characters, np.uint8)
        # All digits are alike, but for a zero that leads.
        is_digit = typed - ord("0") < 10
        follows = np.append(False, is_digit)
        follows[np.frombuffer(offsets, np.int32, len(text), 4 * text.offset)] = False
        alike = np.maximum(typed, (is_digit & (follows[:-1] | (typed != ord("0")))) * np.uint8(ord("9")))
        buffers = [valid, offsets, pa.py_buffer(alike)]
        shapes = pa.Array.from_buffers(text.type, len(text), buffers, offset=text.offset)
        firsts = _firsts(shapes.dictionary_encode().indices.to_numpy())
        return pd.Series(text.take(firsts), self.text.index[firsts], TEXT)

    @cached_property
    def examples(self) -> pd.Series:
        """The `shapes` that are not missing."""
        return self.present(self.shapes)

    @property
    def gaps(self) -> list[str]:
        """The `shapes` that are missing."""
        return self.shapes.drop(self.examples.index).tolist()

    @staticmethod
    def present(cells: pd.Series) -> pd.Series:
        """Without empty cells and the usual words for a missing value."""
        return cells[~cells.str.lower().isin(_MISSING)]

    @cached_property
    def reads(self) -> dict[str, pd.Series]:
        """Which examples are numbers, under each decimal mark."""
        return {mark: self.examples.str.fullmatch(_numeral(mark)) for mark in OTHER_MARK}

    def telling_numbers(self) -> pd.Index:
        """The lines whose cells tell all that matters of how numbers are written here."""
        is_number = self.reads["."] | self.reads[","]
        return self.examples.index[is_number].append(self.examples.index[~is_number][:1])

    def shows(self, mark: str) -> pd.Series:
        """The examples that are numbers only if this is the decimal mark."""
        return self.examples[self.reads[mark] & ~self.reads[OTHER_MARK[mark]]]

    @cached_property
    def kind(self) -> str:
        """One of "number", "bool", "time" or "label". Spoilt cells do not change it, and are refused."""
        if (self.reads["."] | self.reads[","]).all():
            return "number"
        present = self.present(self.values)
        if present.str.lower().isin(list(_TRUTH)).all():
            return "bool"
        if present.str.fullmatch(DATE).mean() > 0.5:
            return "time"
        if present.str.fullmatch(_WITH_UNIT).sum() > max(_FEW_CODES, len(present) / 2):
            return "number"
        numeric = present.str.fullmatch(f"(?:{_numeral('.')}|{_numeral(',')}|{_DECORATED})")
        words, numerals = present[~numeric], present[numeric]
        if numerals.empty:
            return "label"
        only_blanks = (words.str.lower().isin(_DOUBTFUL) | words.str.startswith("#")).all()
        measured = len(numerals) > _FEW_CODES or not numerals.str.fullmatch("-?[0-9]+").all()
        return "number" if only_blanks or (measured and len(numerals) > len(words)) else "label"

    def labels(self, words_are_missing: bool = False) -> pd.Series:
        """Text as typed. "NA" may be Namibia, so it is missing only on request."""
        values = self.present(self.values) if words_are_missing else self.values
        return self.spread(pd.Series(values.tolist(), values.index, str))

    def lookalikes(self) -> str | None:
        """Words for two labels that differ only in case, Unicode form or a full stop, if there are any."""
        # Short codes, such as grades a and A, may well differ by case alone.
        words = self.values[self.values.str.len() > 2].astype(object)
        key = words.map(lambda word: folded(word).rstrip("."))
        if not (again := key.duplicated()).any():
            return None
        (line, one), (other_line, other), *_ = words[key == key[again].iloc[0]].items()
        return f"Column {self.name!r} has {one!a} on line {line:,} and {other!a} on line {other_line:,}"

    def codes(self) -> pd.Series:
        """Labels, as whole numbers if those print exactly as typed, so that 2 comes before 10."""
        if not self.values.str.fullmatch("(?:0|-?[1-9][0-9]{0,14})").all():
            return self.labels()
        return self.spread(self.values.astype("int64[pyarrow]").astype("Int64"))

    def matching(self, known: Iterable[Any]) -> pd.Series:
        """The labels of a fit, of whatever type, that the cells spell. Other cells stay as text."""
        spellings: dict[str, Any] = {}
        for label in known:
            spellings |= dict.fromkeys(_spellings(label), label)
            spellings[str(label)] = label
        # NA is a label only if it was one at the fit.
        values = self.values[
            self.values.isin(spellings) | self.values.index.isin(self.present(self.values).index)
        ]
        return self.spread(pd.Series([spellings.get(cell, cell) for cell in values], values.index, object))

    def truths(self) -> pd.Series:
        """TRUE and FALSE in any case, or 1 and 0."""
        present = self.present(self.values)
        truths = present.str.lower().map(_TRUTH | {"1": True, "0": False})
        self.refuse(present[truths.isna()], "is neither true nor false. Correct it")
        return self.spread(truths.astype("boolean"))

    def refuse(self, bad: pd.Series, problem: str) -> None:
        """If there are any such cells, raise, naming the first."""
        if len(bad):
            raise DataError(f"Line {bad.index[0]:,}: {bad.iloc[0][:80]!r} in column {self.name!r} {problem}.")

    def spread(self, read: pd.Series) -> pd.Series:
        """From some of the `values` to every row. The others are missing."""
        distinct = read.reindex(self.values.index).array
        return pd.Series(distinct.take(self._coded[0], allow_fill=True), self.cells.index, read.dtype)


def _spellings(label: Any) -> list[str]:
    if isinstance(label, bool):
        return [str(label).lower(), str(label).upper()]
    if isinstance(label, int | float):
        forms = [str(label), *([f"{label:.0f}", f"{label:.1f}"] if float(label).is_integer() else [])]
        return forms + [form.replace(".", ",") for form in forms]
    return (
        [str(label).removesuffix(" 00:00:00")]
        if isinstance(label, pd.Timestamp)
        else [unicodedata.normalize("NFC", str(label).strip())]
    )


_EITHER = r"[^0-9]*[1-9][0-9]{0,2}[.,][0-9]{3}[^0-9]*"
# Up to 18 digits always fit in 64 bits.
_WHOLE = r"-?[0-9]{1,18}"


def decimal_mark(columns: Iterable[Column], delimiter: str, spare: Sequence[Column] = ()) -> str | None:
    """The mark that these numeric columns show, or else that the ``spare`` ones or the delimiter do."""
    shown: dict[str, tuple[Column, pd.Series]] = {}
    for column in columns:
        for mark in OTHER_MARK:
            if len(cells := column.shows(mark)):
                shown.setdefault(mark, (column, cells))
    if len(shown) == 2:
        (usual, seen), (column, odd) = sorted(shown.values(), key=lambda found: found[1].index[0])
        column.refuse(
            odd,
            f"has another decimal mark than {seen.iloc[0]!r} in column {usual.name!r} on line "
            f"{seen.index[0]:,}. Use one mark throughout",
        )
    marks = list(shown) or [mark for mark in OTHER_MARK if any(len(column.shows(mark)) for column in spare)]
    return marks[0] if len(marks) == 1 else ("." if delimiter in ", " else None)


def read_numbers(column: Column, mark: str | None) -> pd.Series:
    """``mark`` is the file's decimal mark, or None if nothing shows it."""
    examples = column.examples
    written = set("".join(examples.str.replace("[0-9]+", "", regex=True).unique()))
    _refuse_doubts(column, mark, sorted(written.intersection(CURRENCIES)))
    if column.decimals is not None:
        return pd.Series(column.decimals, column.cells.index, copy=False)
    meanings = {mark or ".": ".", "-": "-", "−": "-", "(": "-", "e": "e", "E": "E"}
    text, gaps = column.text, column.gaps
    text = text.mask(text.isin(gaps)) if gaps else text
    # Grouping and currency signs go first, while a point that groups can still be told from a decimal one.
    for character in sorted(written, key=meanings.__contains__):
        if (meaning := meanings.get(character, "")) != character:
            text, examples = (
                cells.str.replace(character, meaning, regex=False) for cells in (text, examples)
            )
    if len(examples) and examples.str.fullmatch(_WHOLE).all():
        return text.astype("int64[pyarrow]").astype("Int64" if text.hasnans else int)
    return text.astype("double[pyarrow]").astype(float)


def _refuse_doubts(column: Column, mark: str | None, currencies: list[str]) -> None:
    examples = column.examples
    if len(words := examples[~(column.reads["."] | column.reads[","])]):
        missing = shlex.quote(f"--missing={words.iloc[0][:40]}")
        fix = f"{'or ' * column.fitted}pass {missing} if it is missing{column.or_as_labels}"
        column.refuse(words, f"is not a plain number. Correct it, {fix}")
    if currencies[1:]:
        other = examples[examples.str.contains(currencies[1], regex=False)]
        column.refuse(other, f"stands among amounts in {currencies[0]}. Convert them to one currency")
    either = examples[examples.str.fullmatch(_EITHER)]
    if mark:
        other = OTHER_MARK[mark]
        column.refuse(
            column.shows(other),
            f"is not a number if the decimal mark is {mark!r}. Correct it, or change --decimal",
        )
        grouped = (
            column.form.decimal or currencies or column.shows(mark).str.contains(other, regex=False).any()
        )
        either = either.iloc[:0] if grouped else either[either.str.contains(other, regex=False)]
    if len(either):
        value = either.iloc[0]
        inside = "," if "," in value else "."
        column.refuse(
            either,
            f"could be {value.replace(',', '.')} or {value.replace(inside, '')}. Pass --decimal "
            f"'{inside}' for the first, or --decimal '{OTHER_MARK[inside]}' for the second",
        )


_NUMBERS = r"^(?P<first>\d{1,4})(?P<mark>[-/.]) ?(?P<second>\d{1,2})[-/.]"
_FULL_YEAR = r"^[^:]*\d{4}(?:[^:]|$)"


def read_dates(column: Column) -> pd.Series:
    """The column as times. One date such as 31/01/2024 settles the order for all."""
    text, order = column.present(column.values), column.form.dates
    labels = column.or_as_labels
    column.refuse(text[~text.str.fullmatch(DATE)], f"is not a date. Write it as 2024-01-31{labels}")
    first, second, shows_day, shows_month = _leading(text)
    year_last = first <= 31
    if order is None:
        flags = "Pass --dates day-first or --dates month-first"
        column.refuse(
            text[~text.str.contains(_FULL_YEAR)], f"has no century. {flags} for the nearest one{labels}"
        )
        order = "month-first" if shows_month.any() else "day-first" if shows_day.any() else None
        if order is None:
            either = first.index[year_last & (first != second)]
            column.refuse(
                text[either], f"could have the day or the month first. {flags}, or write it as 2024-01-31"
            )
    day_first = order == "day-first" and year_last.any()
    try:
        times = pd.to_datetime(text.astype(object), format="mixed", dayfirst=day_first, errors="coerce")
        months = times.dt.month[first.index]
    except (ValueError, AttributeError) as error:
        raise DataError(f"Column {column.name!r} mixes time zones. Write all its times in one.") from error
    # pandas swaps the day and the month of any date that does not fit the order.
    swapped = months != second.mask(year_last & (not day_first), first)
    column.refuse(
        text[times.isna() | swapped.reindex(text.index, fill_value=False)],
        f"is not a {order or 'real'} date. Write all the column's dates in one order{labels}",
    )
    return column.spread(times)


def telling_dates(column: Column) -> list[pd.Index]:
    """The first lines that show the day first, or the month."""
    if not column.examples.str.match(_NUMBERS).any():
        return []
    return [shows.index[shows][:1] for shows in _leading(column.values)[2:]]


def _leading(text: pd.Series) -> tuple[pd.Series, ...]:
    """Of dates in figures: their first two numbers, and which show that the day comes first, or the month."""
    parts = text.str.extract(_NUMBERS).dropna()
    first, second = (parts[name].astype("int64[pyarrow]").astype(int) for name in ("first", "second"))
    # Those who write dates with dots put the day first.
    shows_day = (first > 12) | (parts["mark"] == ".")
    return first, second, (first <= 31) & shows_day, (first <= 31) & (second > 12)
