"""The labelled objects that users hold: views of a record, beside the rows if those are still there."""

from mmstats.results.adapter import ModelResult
from mmstats.results.mixture import MixtureResult
from mmstats.results.several import MultilevelResult

AnyResult = ModelResult | MultilevelResult | MixtureResult
