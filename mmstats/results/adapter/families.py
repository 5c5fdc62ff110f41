"""Our families as statsmodels'."""

from statsmodels.genmod import families
from statsmodels.genmod.families import links

from mmstats.families import Family, link_name

_LINKS = {
    link_name(kind()): kind
    for kind in (
        *(links.Logit, links.Probit, links.CLogLog, links.LogLog, links.Cauchy),
        *(links.Log, links.Identity, links.Sqrt, links.InversePower, links.InverseSquared),
    )
}


def statsmodels_family(family: Family) -> families.Family:
    """A new object. Never share one: a binomial remembers the trials of its last model."""
    kind = getattr(families, family.title.removeprefix("quasi").title().replace(" ", ""))
    shape = [] if family.shape_name is None else [family.shape or 1.0]
    made = kind(_LINKS[family.link.name](), *shape, check_link=False)
    # The fit has already accepted the link, so statsmodels need not warn of it.
    made.safe_links = [type(made.link)]
    return made
