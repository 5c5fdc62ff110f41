"""The first stage of a fit by itself."""

from mmstats.data.frames import Arguments
from mmstats.design.learning import learn_partitions, learn_table, read_table
from mmstats.design.plan import make_plan
from mmstats.options import Control


def learn(formula, data, **arguments):
    """The design and the sample, with the fine bins of any bins()."""
    return learn_table(*read_table(formula, data, Control(), **arguments))


def learn_parts(formula, partitions, **arguments):
    """The design of rows that are held as several frames."""
    given = Arguments(dict.fromkeys(partitions.columns), None)
    return learn_partitions(make_plan(formula, given, **arguments), partitions)
