"""Dates that pandas parses, once it is settled whether the day or the month comes first."""

import pandas as pd

from mmstats.cli.datafiles.cells import DATE, Column
from mmstats.errors import DataError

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
