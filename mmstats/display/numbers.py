"""Numbers, counts and lists of names as a reader wants to see them."""

import math
from collections.abc import Iterable
from decimal import Decimal

STAR_LEGEND = "Signif. codes: 0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"

_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))
# Powers of ten that print without an exponent.
_FIXED_POWERS = range(-4, 9)
# Common decimals may give a column's largest value this many digits more than were asked for.
_EXTRA_DIGITS = 5
# Past this power of ten, a float's logarithm no longer fixes three digits of the mantissa.
_LAST_EXACT_POWER = 1e11
_LARGEST_COUNT = 10**15


def format_number(x: float, digits: int = 4) -> str:
    """Round to significant digits, keeping the whole of an integer part, as R does.

    >>> [format_number(x) for x in (3.14159, 0.5, 123456.7, 1.5e-7, 0.0, float("nan"))]
    ['3.142', '0.5', '123457', '1.5e-07', '0', 'NA']
    """
    if math.isnan(x):
        return "NA"
    if math.isinf(x):
        return "Inf" if x > 0 else "-Inf"
    if x == 0:
        return "0"
    mantissa, power = _scientific(x, digits)
    if power in _FIXED_POWERS:
        return f"{x:.{_decimals(x, digits)}f}"
    return f"{mantissa}e{power:+03d}"


def format_column(values: Iterable[float], digits: int = 4) -> list[str]:
    """Give values the same decimals: enough for each to show `digits` significant digits.

    A value too small or too large to share them is formatted alone, so none is rounded to zero.

    >>> format_column([12.5, -0.03127, 1e-12, float("nan")])
    ['12.50000', '-0.03127', '1e-12', 'NA']
    """
    column = [float(x) for x in values]
    powers = {x: _scientific(x, digits)[1] for x in column if math.isfinite(x) and x != 0}
    fixed = {x: power for x, power in powers.items() if power in _FIXED_POWERS}
    top = max(fixed.values(), default=0)
    shared = {x for x, power in fixed.items() if top - power <= _EXTRA_DIGITS}
    decimals = max((_decimals(x, digits) for x in shared), default=0)
    # Adding zero turns -0.0 into 0.0.
    return [f"{x + 0.0:.{decimals}f}" if x in shared or x == 0 else format_number(x, digits) for x in column]


def _scientific(x: float, digits: int) -> tuple[str, int]:
    """The rounded mantissa, without trailing zeros, and the power of ten."""
    mantissa, power = f"{x:#.{digits - 1}e}".split("e")
    return mantissa.rstrip("0").rstrip("."), int(power)


def _decimals(x: float, digits: int) -> int:
    mantissa, power = _scientific(x, digits)
    return max(0, len(mantissa.partition(".")[2]) - power)


def format_count(n: float) -> str:
    """A count, or a sum of weights, with thousands separators.

    >>> [format_count(n) for n in (1234567, 1234.5, 0.004, 25 * 10**5000)]
    ['1,234,567', '1,234.5', '0.004', '2.50e+5001']
    """
    if _LARGEST_COUNT <= n < math.inf:
        # A bound on the number of models can be too large for a float, and for str().
        return f"{Decimal(int(n)):.2e}"
    if not math.isfinite(n) or abs(n) < 1:
        return format_number(n, 3)
    return f"{n:,.2f}".rstrip("0").rstrip(".")


def format_probability(log_p: float) -> str:
    """Three significant digits of a probability, from its natural logarithm.

    Only a logarithm of minus infinity prints as 0.

    >>> [format_probability(x) for x in (0.0, math.log(0.04321), -5000 * math.log(10))]
    ['1', '0.0432', '1e-5000']
    """
    if math.isnan(log_p) or log_p == -math.inf or log_p > -700:
        return format_number(math.exp(log_p), 3)
    log10 = log_p / math.log(10)
    if log10 < -_LAST_EXACT_POWER:
        return f"10^({format_number(log10, 3)})"
    power = math.floor(log10)
    mantissa, carry = _scientific(10 ** (log10 - power), 3)
    return f"{mantissa}e{power + carry}"


def stars(log_p: float) -> str:
    """R's significance code for a p-value, from its natural logarithm.

    >>> stars(math.log(0.004)), stars(math.log(0.5))
    ('**', '')
    """
    return next((code for level, code in _STARS if log_p <= math.log(level)), "")


def count_of(n: float, noun: str, plural: str | None = None) -> str:
    """A count and its noun.

    >>> count_of(1, "group"), count_of(1200, "group"), count_of(2, "class", "classes")
    ('1 group', '1,200 groups', '2 classes')
    """
    count = format_count(n)
    plural = plural or noun + "s"
    return f"{count} {noun if count == '1' else plural}"


def list_names(names: Iterable[object], most: int = 8) -> str:
    """Up to `most` names, and a count of the rest.

    >>> list_names("abc"), list_names("abcdefgh", most=3)
    ('a, b and c', 'a, b, c and 5 more')
    """
    words = [str(name) for name in names]
    if len(words) > most:
        words[most:] = [f"{format_count(len(words) - most)} more"]
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def format_group(label: object) -> str:
    """A group's label, which is a tuple where columns were crossed.

    >>> format_group("north"), format_group(("north", 2))
    ('north', 'north:2')
    """
    return ":".join(map(str, label)) if isinstance(label, tuple) else str(label)


def format_df(df: float) -> str:
    """Degrees of freedom, with the digits that their p-value depends on.

    >>> format_df(12), format_df(2.71828), format_df(48211.7), format_df(math.inf)
    ('12', '2.718', '48,212', 'Inf')
    """
    return format_amount(df, 4)


def format_amount(value: float, digits: int = 3) -> str:
    """A total that need not be whole, such as an exposure."""
    return format_count(round(value)) if 1000 <= value < 1e15 else format_number(value, digits)


def format_interval(values: Iterable[float], ratios: bool = False) -> str:
    """An estimate and its interval, as journals print them: with two decimals, or as many more as tell them
    apart. With ``ratios``, the values are logarithms, and their exponentials are printed.

    >>> format_interval([0.5, 0.1, 0.9], ratios=True), format_interval([0.0012, -0.0004, 0.003])
    ('1.65 (1.11 to 2.46)', '0.0012 (-0.0004 to 0.0030)')
    """
    numbers = [float(x) for x in values]
    if ratios:
        numbers = [math.inf if x > 700 else math.exp(x) for x in numbers]
    if any(map(math.isnan, numbers)):
        return "not estimable"
    resolution = min((numbers[2] - numbers[1]) / 4, numbers[0] if ratios else math.inf)
    decimals = max(-math.floor(math.log10(resolution)), 2) if 0 < resolution < math.inf else 2
    centre, low, high = (
        f"{x:z.{decimals}f}" if decimals < 9 and abs(x) < 1e7 else format_number(x, 3) for x in numbers
    )
    return f"{centre} ({low} to {high})"
