"""Dates on the clock that the fit used, so that one instant has one hour and one day."""

import datetime
import re
import zoneinfo
from contextlib import suppress

import pandas as pd

from mmstats.errors import DataError

# The zone of dates that have none.
NAIVE = "naive"


def zone_of(column: pd.Series) -> str | None:
    """The name of the time zone of a column of dates. Durations have none, nor do some rare zones."""
    first = next(iter(column.dropna()), None)
    if first is None or column.dtype.kind == "m" or isinstance(first, datetime.timedelta):
        return None
    if (zone := getattr(first, "tzinfo", None)) is None:
        return NAIVE
    # dateutil's zones are named by their files.
    name = re.sub(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", r"\1", str(zone))
    if not is_zone(name) and zone.utcoffset(None) is not None:
        name = str(datetime.timezone(zone.utcoffset(None)))
    return name if is_zone(name) else None


def is_zone(name: str) -> bool:
    """Whether it is `NAIVE`, an offset such as "UTC+01:00", or a name such as "Europe/Paris"."""
    with suppress(zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        return bool(re.fullmatch(rf"{NAIVE}|UTC([+-]\d\d:\d\d)?", name) or zoneinfo.ZoneInfo(name))
    return False


def as_times(values: pd.Index, zone: str | None, name: str) -> pd.Index:
    """Dates in this zone, or durations. They have one unit, in case an expression makes a number of them."""
    if values.dtype.kind == "m":
        return values.as_unit("us")
    aware = zone not in (None, NAIVE)
    if zone is not None and len(values) and aware != (pd.Timestamp(values[0]).tz is not None):
        had, has = (f"the time zone {zone}", "none") if aware else ("no time zone", "one")
        raise DataError(
            f"Column {name!r} had {had} at the fit, but has {has} now. Say what its clock times mean, as "
            f"with data[{name!r}].dt.tz_localize({zone if aware else None!r})."
        )
    times = pd.to_datetime(values, utc=aware).as_unit("us")
    return times.tz_convert(zone) if aware else times
