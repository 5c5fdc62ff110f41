"""A module for each kind of term. `base.Term` says what a kind must do."""

from mmstats.terms.base import Term
from mmstats.terms.bins import Bins, RecodedFactor
from mmstats.terms.curve import Curve
from mmstats.terms.factor import Factor
from mmstats.terms.line import Line

# A saved term is of the first kind that claims it.
TERM_KINDS: tuple[type[Term], ...] = (Curve, Bins, RecodedFactor, Factor, Line)
