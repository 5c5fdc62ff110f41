"""An object for each family and each link: derivatives, deviance, range and sampling."""

from mmstats.families.base import IDENTITY, Family, Link, RowTerms
from mmstats.families.counts import Binomial, logistic_bound
from mmstats.families.names import FAMILIES, link_name, make_family, resolve_family
from mmstats.families.power import Normal
