"""The keywords of `fit`, each stated once: its signature, the command line and scikit-learn read them here.

To add an option, add a field to `Options`. To add a column role, add it to `COLUMN_ROLES`.
"""

import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from mmstats.errors import OptionError
from mmstats.options import LIMITS, OPTIONS, Keyword, Options

F = TypeVar("F", bound=Callable[..., Any])

COLUMN_ROLES = {
    "freq_weights": "how many rows each row stands for",
    "var_weights": "each row's precision, or a proportion's trials",
    "sampling_weights": "each row's weight in a survey or an undersample, on any scale",
    "offset": "what is added to the linear predictor",
    "exposure": "the time or size at risk",
    "clusters": "which rows may be dependent, so that tests and intervals allow for it",
}
KEYWORDS: dict[str, Keyword] = {
    "family": Keyword(
        None,
        "NAME",
        '"binomial", "gaussian", "poisson", "gamma", "negative_binomial", "tweedie", "inverse_gaussian", '
        '"quasipoisson" or "quasibinomial", with a link if need be ("binomial(probit)"), or a statsmodels '
        "family. Left out, it is binomial for a two-valued or two-column response, and else Gaussian. By "
        "name, the negative binomial's alpha is estimated, and the Tweedie power is 1.5 unless it is given, "
        'as in "tweedie(1.7)".',
    ),
    **{
        role: Keyword(None, "COLUMN", f"A column name or an array: {what}.")
        for role, what in COLUMN_ROLES.items()
    },
    **OPTIONS,
    "namespace": Keyword(
        None, None, "Where the formula finds functions and constants. By default, where `fit` is called."
    ),
}


def read_keywords(groups: Any, keywords: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The arguments of `fit`, as its options and as the keywords with which to learn the encoding."""
    given = with_defaults("fit", keywords, KEYWORDS)
    chosen = {name: given.pop(name) for name in OPTIONS}
    options = Options.read(chosen, grouped=groups is not None, clustered=given["clusters"] is not None)
    if groups is None and (options.vary or options.intercepts == "own"):
        raise OptionError(
            "vary and intercepts say how groups may differ. Pass groups= too, or leave them out."
        )
    for name in (name for name in LIMITS if getattr(options, name)):
        if groups is None or not options.merge:
            raise OptionError(
                f"{name} limits the models that groups are merged into. Pass groups=, and leave merge on."
            )
    # Gating goes on as it was given: the names in a list are columns, and must not be parsed as a formula.
    given.update(
        groups=groups,
        gating=chosen["gating"],
        random_state=options.random_state,
        in_columns=options.in_columns,
    )
    return options, given


def with_defaults(caller: str, keywords: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A value for each of the names. Any other keyword is refused, as Python would refuse it."""
    if unknown := [name for name in keywords if name not in names]:
        raise TypeError(f"{caller}() got an unexpected keyword argument {unknown[0]!r}")
    return {name: keywords.get(name, KEYWORDS[name].default) for name in names}


def showing_keywords(names: Collection[str]) -> Callable[[F], F]:
    """Show these in place of a function's ``**keywords``, and of a line "{keywords}" in its docstring."""

    def decorate(function: Any) -> Any:
        signature, kind = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        *own, _ = signature.parameters.values()
        added = [inspect.Parameter(name, kind, default=KEYWORDS[name].default) for name in names]
        function.__signature__ = signature.replace(parameters=own + added)
        if function.__doc__:
            wrapper = textwrap.TextWrapper(104, "    ", "    ", break_on_hyphens=False)
            entries = (f"{name}\n{wrapper.fill(KEYWORDS[name].help)}" for name in names)
            function.__doc__ = inspect.cleandoc(function.__doc__).replace("{keywords}", "\n".join(entries))
        return function

    return decorate
