"""The largest inputs that are accepted. Each is checked before the work that it would make."""

from mmstats.errors import LimitError

MAX_COLUMNS = 5_000
# A factor that is held as codes, and one that makes a column for each level.
MAX_LEVELS, MAX_DUMMIES = 100_000, 1_000
MAX_GROUPS = 100_000
MAX_SEGMENTS = 1_000
# Past this a value counts as infinite, since weighted sums of its square would overflow.
MAX_MAGNITUDE = 1e100
# The tests of groups take the response to the sixth power, which must neither overflow nor vanish.
MAX_RESPONSE_SIZE = 1e30
# Under a log link, this range of offsets is already a ratio of 1e43 between means.
MAX_LOG_OFFSET_RANGE = 100
MAX_FORMULA_LENGTH = 250_000
MAX_SYMBOLS = 40_000
MAX_EXPRESSION_LENGTH = 5_000
MAX_NESTING = 50
# Evaluating or pickling a tree takes up to three of Python's 1,000 stack frames for each level.
MAX_DEPTH = 330
MAX_INTERACTION = 8
MAX_DEGREE = 20
# Terms made on the way to the final list, repeats included.
MAX_EXPANSION = 100_000


def check_columns(count: float, source: str) -> None:
    """Refuse a term or a formula that would make too many columns."""
    if count > MAX_COLUMNS:
        raise LimitError(
            f"{source} would make more than {MAX_COLUMNS:,} columns, which is the limit. "
            "Use fewer terms, interactions, levels or degrees of freedom."
        )
