"""Arguments that statsmodels spells differently, or that have no counterpart here."""

from typing import Any

from mmstats.errors import OptionError, UnavailableError


def either(**spellings: Any) -> Any:
    """The value of an argument that has two names."""
    first, second = spellings.values()
    if first is not None and second is not None:
        raise OptionError(f"{' and '.join(spellings)} are the same argument. Pass only one.")
    return second if first is None else first


def refuse(advice: str, /, **given: Any) -> None:
    """Refuse those of these arguments that were given."""
    for name, value in given.items():
        if value is not None:
            raise UnavailableError(f"statsmodels' {name}= is not supported. {advice}")
