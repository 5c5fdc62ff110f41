"""An object for each family and each link: derivatives, deviance, range and sampling."""

from mmstats.families.base import Family, RowTerms
from mmstats.families.counts import Binomial, logistic_bound
from mmstats.families.links import IDENTITY, Link
from mmstats.families.names import FAMILIES, link_name, make_family, resolve_family
from mmstats.families.power import Normal
