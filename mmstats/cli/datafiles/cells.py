"""Cells of text as numbers, codes, truth values and dates. What could be read in two ways is an error."""

import shlex
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmstats.cli.datafiles.sheet import Format
from mmstats.errors import DataError

MISSING = ("na", "n/a", "#n/a", "nan", "null", "none", "<na>")
# These may stand for a missing value or for zero.
_DOUBTFUL = ("-", "--", "–", "—", ".", "?", "missing", "unknown")
# Up to this many whole numbers among words, such as 1, 2, 3+, are codes rather than spoilt measurements.
_FEW_CODES = 10
_SPACES = " '’\u00a0\u202f"
_OTHER = {".": ",", ",": "."}
_EITHER = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_DECORATED = rf"[-+(]*(?:[$€£¥₽₹] ?)?-?[0-9][0-9.,{_SPACES}]*[%$€£¥₽₹)-]?"
_DATE = r"[0-9]{1,4}(?:[-/.][0-9]{1,2}[-/.]|[- ][A-Za-z]{3,9}[- ])[0-9]{1,4}(?:[ T].*)?"
_YEAR_FIRST = r"[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}(?:[ T].*)?"
_TRUTH = {"true": True, "false": False}


def _numeral(mark: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{_OTHER[mark]}{_SPACES}][0-9]{{3}})+"
    return rf"[-+]?(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a sheet. Its distinct cells are judged once each, under the first line that has them."""

    name: str
    cells: pd.Series
    form: Format

    @cached_property
    def _coded(self) -> tuple[np.ndarray, pd.Series]:
        # An accent is the same whether it is typed with its letter or after it.
        text = self.cells.str.strip().str.normalize("NFC")
        text = text.mask(text.isin(["", *self.form.missing]))
        return pd.factorize(text)[0], text.dropna().drop_duplicates()

    @property
    def values(self) -> pd.Series:
        """The distinct cells that are not empty."""
        return self._coded[1]

    @cached_property
    def present(self) -> pd.Series:
        """The same, without the usual words for a missing value, and with plain minus signs."""
        return self.values[~self.values.str.lower().isin(MISSING)].str.replace("−", "-")

    @cached_property
    def _reads(self) -> dict[str, pd.Series]:
        """Which cells are numbers, under each decimal mark."""
        return {mark: self.present.str.fullmatch(_numeral(mark)) for mark in _OTHER}

    def shows(self, mark: str) -> pd.Series:
        """The cells that are numbers only if this is the decimal mark."""
        return self.present[self._reads[mark] & ~self._reads[_OTHER[mark]]]

    @cached_property
    def kind(self) -> str:
        """One of "number", "bool", "time" or "label". Spoilt numbers are a "number", to be refused."""
        present = self.present
        if present.empty:
            return "number"
        if present.str.lower().isin(list(_TRUTH)).all():
            return "bool"
        if present.str.fullmatch(_DATE).all() and not (self._reads["."] | self._reads[","]).all():
            return "time"
        numeric = self._reads["."] | self._reads[","] | present.str.fullmatch(_DECORATED)
        words, numerals = present[~numeric], present[numeric]
        if numerals.empty:
            return "label"
        only_blanks = (words.str.lower().isin(_DOUBTFUL) | words.str.startswith("#")).all()
        measured = len(numerals) > _FEW_CODES or not numerals.str.fullmatch("-?[0-9]+").all()
        return "number" if only_blanks or (measured and len(numerals) > len(words)) else "label"

    def numbers(self, mark: str | None) -> pd.Series:
        """``mark`` is the file's decimal mark, or None if nothing shows it."""
        present, fix = self.present, f"or pass --text {shlex.quote(self.name)} if the column holds labels"
        if len(words := present[~(self._reads["."] | self._reads[","])]):
            missing = shlex.quote(f"--missing={words.iloc[0][:40]}")
            self.refuse(words, f"is not a plain number. Correct it, pass {missing} if it is missing, {fix}")
        if mark and len(others := self.shows(_OTHER[mark])):
            self.refuse(
                others, f"is not a number if the decimal mark is {mark!r}. Correct it, or change --decimal"
            )
        either = present[present.str.fullmatch(_EITHER)]
        if mark:
            grouped = self.form.decimal or self.shows(mark).str.contains(_OTHER[mark], regex=False).any()
            either = either.iloc[:0] if grouped else either[either.str.contains(_OTHER[mark], regex=False)]
        if len(either):
            value = either.iloc[0]
            inside = value[-4]
            self.refuse(
                either,
                f"could be {value.replace(',', '.')} or {value.replace(inside, '')}. Pass --decimal "
                f"'{inside}' for the first, or --decimal '{_OTHER[inside]}' for the second",
            )
        mark = mark or "."
        plain = present.str.replace(f"[{_OTHER[mark]}{_SPACES}]", "", regex=True).str.replace(mark, ".")
        numbers = self._spread(plain.astype(object).astype(float)).astype(float)
        whole = plain.str.fullmatch("[-+]?[0-9]{1,15}").all() and not numbers.hasnans
        return numbers.astype(int) if whole else numbers

    def labels(self, words_are_missing: bool = False) -> pd.Series:
        """Text as typed. "NA" may be Namibia, so it is missing only on request."""
        return self._spread(self.values[self.present.index] if words_are_missing else self.values)

    def lookalikes(self) -> str | None:
        """Words for two labels that differ only in case, Unicode form or a full stop, if there are any."""
        # Short codes, such as grades a and A, may well differ by case alone.
        words = self.values[self.values.str.len() > 2]
        key = words.str.normalize("NFKC").str.casefold().str.rstrip(".")
        if not (again := key.duplicated()).any():
            return None
        (line, one), (other_line, other), *_ = words[key == key[again].iloc[0]].items()
        return f"Column {self.name!r} has {one!a} on line {line:,} and {other!a} on line {other_line:,}"

    def codes(self) -> pd.Series:
        """Labels, as whole numbers if those print exactly as typed, so that 2 comes before 10."""
        if not self.values.str.fullmatch("0|-?[1-9][0-9]{0,14}").all():
            return self.labels()
        return self._spread(self.values.astype(int)).astype("Int64")

    def matching(self, known: Iterable[Any]) -> pd.Series:
        """The labels of a fit, of whatever type, that the cells spell. Other cells stay as text."""
        spellings: dict[str, Any] = {}
        for label in known:
            spellings |= dict.fromkeys(_spellings(label), label)
            spellings[str(label)] = label
        # Where the labels are not text, NA cannot be one.
        values = self.values
        if not any(isinstance(label, str) for label in spellings.values()):
            values = values[self.present.index]
        return self._spread(pd.Series([spellings.get(cell, cell) for cell in values], values.index, object))

    def truths(self) -> pd.Series:
        """TRUE and FALSE in any case, or 1 and 0."""
        truths = self.present.str.lower().map(_TRUTH | {"1": True, "0": False})
        if truths.hasnans:
            self.refuse(self.present[truths.isna()], "is neither true nor false. Correct it")
        return self._spread(truths).astype("boolean")

    def times(self) -> pd.Series:
        """Only year-month-day is read, since 01/02/2024 is two different days."""
        iso = self.present.where(self.present.str.fullmatch(_YEAR_FIRST))
        try:
            times = pd.to_datetime(iso, format="ISO8601", errors="coerce")
        except ValueError as error:
            raise DataError(f"Column {self.name!r} mixes time zones. Write all its times in one.") from error
        if times.hasnans:
            fix = f"or pass --text {shlex.quote(self.name)} to take the column for labels"
            self.refuse(
                self.present[times.isna()], f"is not a date of the form 2024-01-31. Rewrite it so, {fix}"
            )
        return self._spread(times)

    def refuse(self, bad: pd.Series, problem: str) -> None:
        """Raise, naming the first of these cells."""
        raise DataError(f"Line {bad.index[0]:,}: {bad.iloc[0][:80]!r} in column {self.name!r} {problem}.")

    def _spread(self, read: pd.Series) -> pd.Series:
        """From some of the distinct cells to every row. The others are missing."""
        distinct = read.reindex(self.values.index).reset_index(drop=True)
        return distinct.reindex(self._coded[0]).set_axis(self.cells.index)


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


def decimal_mark(columns: Iterable[Column], delimiter: str, form: Format) -> str | None:
    """The mark that was given, or else the one that these numeric columns show."""
    if form.decimal:
        return form.decimal
    shown: dict[str, tuple[Column, pd.Series]] = {}
    for column in columns:
        for mark in _OTHER:
            if len(cells := column.shows(mark)):
                shown.setdefault(mark, (column, cells))
    if len(shown) == 2:
        (usual, seen), (column, odd) = sorted(shown.values(), key=lambda found: -len(found[1]))
        column.refuse(
            odd,
            f"has another decimal mark than {seen.iloc[0]!r} in column {usual.name!r} on line "
            f"{seen.index[0]:,}. Use one mark throughout",
        )
    return next(iter(shown), "." if delimiter == "," else None)
