"""What a formula does with each column, for a reader that has to choose the columns' types."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate, groupby, pairwise

from mmstats.formula.lexer import OPERATORS, depths, is_symbol, read_words
from mmstats.formula.limits import MAX_NESTING
from mmstats.formula.names import Scope
from mmstats.formula.terms import expand, parse


def possible_columns(formula: str) -> set[str]:
    """Whatever in a formula could name a column, when the columns are not yet known."""
    words = read_words(formula, ())
    found = {word.text for word in words if word.kind == "column"}
    found |= {word.text[1:-1] for word in words if word.kind == "string"}
    for parts in (word.text.split(".") for word in words if word.kind == "name"):
        found.update(accumulate(parts[:MAX_NESTING], "{}.{}".format))
    # A whole term can be a column too, as in y ~ unit price.
    runs = (list(run) for between, run in groupby(words, lambda w: is_symbol(w, *OPERATORS)) if not between)
    return found | {formula[run[0].start : run[-1].end] for run in runs if run[1:]}


def column_uses(formula: str, columns: Collection[str], dot: Sequence[str]) -> dict[str, set[str]]:
    """Each column's uses: "response", "feature", "factor" (alone inside C()), "subtracted", or "dot" if
    ``.``, which stands for the columns ``dot``, brings it in. A gating formula may follow, after a +.

    >>> uses = column_uses("y ~ . - id + C(zip) - zip", ["y", "id", "zip", "age"], ["id", "zip", "age"])
    >>> sorted(uses["zip"]), uses["id"], uses["age"]
    (['factor', 'subtracted'], {'subtracted'}, {'dot'})
    """
    scope, uses = Scope(columns, {}), defaultdict(set)
    cuts = [
        word.start for word, depth in depths(read_words(formula, ())) if not depth and is_symbol(word, "~")
    ]
    for start, end in pairwise([0, *cuts[1:], len(formula)]):
        parsed = parse(formula[start:end].rstrip("+ "), columns)
        for use, sources in (("response", parsed.responses), ("feature", parsed.offsets)):
            for name in (name for source in sources for name in scope.expression(source).columns):
                uses[name].add(use)
        side = expand(parsed, columns, [name for name in dot if "response" not in uses.get(name, ())])
        kept = {code for term in side.terms for code in term}
        for code, source in side.sources.items():
            feature = scope.feature(source)
            use = "factor" if feature.categorical and feature.expression.column else "feature"
            if side.added[code] <= 0:
                use = "dot" if code in kept else "subtracted"
            for name in feature.expression.columns:
                uses[name].add(use)
    return dict(uses)
