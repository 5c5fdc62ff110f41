"""Numbers that pyarrow parses, once it is settled which mark is the decimal one."""

import shlex
from collections.abc import Iterable, Sequence

import pandas as pd

from mmstats.cli.datafiles.cells import CURRENCIES, OTHER_MARK, Column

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
