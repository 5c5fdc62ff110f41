"""The file's "inference" section: what intervals, tests and the summary need."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache, partial
from typing import Any, TypeVar

import cattrs
import numpy as np
from cattrs import gen

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.basis import CollinearSet
from mmstats.inference.estimate import Covariance, Directions, Estimate, Profile
from mmstats.inference.outcomes import Adjusted, Comparison, Outcome
from mmstats.models.mixture.adequacy import Merge, SizeTest
from mmstats.models.mixture.fit import Identification
from mmstats.models.mixture.search import Start
from mmstats.models.multilevel.merging import MergeStep, Tree
from mmstats.models.multilevel.power import GroupInformation
from mmstats.models.multilevel.search import Candidate
from mmstats.options import Options
from mmstats.records.record import (
    ColumnRecord,
    GroupTotals,
    Measures,
    ModelRecord,
    NullModel,
    Record,
    Relevance,
    ShapeRecord,
    SingleRecord,
    TermTest,
)
from mmstats.records.several import MixtureRecord, MultilevelRecord, OwnFit
from mmstats.saving.checks import check_record
from mmstats.saving.values import (
    expect,
    read_array,
    read_directions,
    read_number,
    write_array,
    write_directions,
    write_number,
)
from mmstats.scoring.model import ScoringModel
from mmstats.scoring.snapshot import Development, Figure, LevelTotals, Performance, Snapshot, Spread

R = TypeVar("R", bound=Record)

_SHARED = "- options columns totals models shapes term_tests development"
_SEVERAL = f"{_SHARED} relevance spread length precision llf log_evidence converged perfect pairs"
# The schema: each object's keys, in the order of its record's fields, whose own names are thus free to
# change. A dash is a field that this section does not hold. A key is left out where the value is the field's
# default.
SCHEMA: dict[type, str] = {
    SingleRecord: f"{_SHARED} groups",
    MultilevelRecord: f"{_SEVERAL} steps tree exact overall "
    "posteriors unseen information not_estimable separated slope_sets shown roots terms common "
    "ordered merging_cost own missed_curves search",
    MixtureRecord: f"{_SEVERAL} proportions gate_rank joint "
    "identification starts merges tests emptied met_collapse trace",
    ColumnRecord: "mean sd indicator rank has_constant sets aliased aliases vif condition_number lone",
    CollinearSet: "columns weights correlation combined",
    GroupTotals: "lines rows count events weight mean exposure sampled",
    ModelRecord: "lines rows count events mean measures estimate is_unpruned unpruned null alone",
    Measures: "relevance dispersion llf deviance pearson log_evidence passes converged perfect priced",
    Relevance: "status precision edf log_bayes_factor enough alike",
    ShapeRecord: "name edf log_bayes_factor precision rows cases response at_risk errors prior frozen",
    TermTest: "terms log_p",
    Development: "snapshot levels",
    LevelTotals: "name rows events exposure",
    Snapshot: "total scored effective spreads performance",
    Spread: "name cuts counts missing new single",
    Performance: "rows units weight observed expected figures",
    Figure: "name values errors",
    NullModel: "intercept llf deviance",
    Estimate: "coefs cov dispersion df cov_type not_estimable separating converged lone withheld "
    "column_df noise firth profiles at_edge pooled pending",
    Profile: "column roots values",
    Covariance: "root signs diagonal",
    Outcome: "statistic df log_p df_resid",
    Adjusted: "test log_p_adjusted",
    Candidate: "name groups test log_p_adjusted gain",
    OwnFit: "deviance edf",
    Comparison: "first second test log_p_adjusted tested",
    MergeStep: "action parts test log_p_adjusted node tested",
    Tree: "children heights",
    GroupInformation: "own among_all in_model dispersions df slopes",
    Identification: "retained held weak",
    Start: "components kept objective llf steps converged trace",
    Merge: "size chosen kept statistic",
    SizeTest: "size statistic log_p log_p_adjusted replicates",
}


def write_inference(record: Record) -> dict[str, Any]:
    return _converter().unstructure(record)


def read_inference(saved: Mapping[str, Any], kind: type[R], scoring: ScoringModel) -> R:
    """The record, once its parts are known to fit each other and the scoring model."""
    record = _converter().structure({**saved, "-": scoring}, kind)
    check_record(record)
    return record


@cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(detailed_validation=False, unstruct_collection_overrides={tuple: list})
    values: list[tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = [
        (float, write_number, read_number),
        *((kind, kind, partial(_exactly, kind)) for kind in (int, bool, str)),
        (Floats, write_array, read_array),
        (Ints, write_array, partial(read_array, dtype=np.intp)),
        (Bools, write_array, partial(read_array, dtype=bool)),
        (Directions, write_directions, read_directions),
        (Options, Options.changed, Options.restored),
        (ScoringModel, repr, partial(_exactly, ScoringModel)),
    ]
    for kind, write, read in values:
        converter.register_unstructure_hook_func(partial(operator.eq, kind), write)
        converter.register_structure_hook_func(partial(operator.eq, kind), partial(_read_with, read))

    def keys(kind: type, writing: bool) -> dict[str, Any]:
        pairs = zip(fields(kind), SCHEMA[kind].split(), strict=True)
        return {field.name: gen.override(rename=key, omit=writing and key == "-") for field, key in pairs}

    def writer(kind: type) -> Callable[[Any], dict[str, Any]]:
        write: Callable[[Any], dict[str, Any]] = gen.make_dict_unstructure_fn(
            kind, converter, **keys(kind, True)
        )
        defaults = {key: field.default for field, key in zip(fields(kind), SCHEMA[kind].split(), strict=True)}
        return lambda record: {
            key: value for key, value in write(record).items() if not _is_default(value, defaults[key])
        }

    converter.register_unstructure_hook_factory(SCHEMA.__contains__, writer)
    converter.register_structure_hook_factory(
        SCHEMA.__contains__,
        lambda kind: gen.make_dict_structure_fn(
            kind, converter, _cattrs_forbid_extra_keys=True, **keys(kind, False)
        ),
    )
    return converter


def _read_with(read: Callable[[Any], Any], saved: Any, _: type) -> Any:
    return read(saved)


def _is_default(value: Any, default: Any) -> bool:
    return value == (
        [] if default == () else write_number(default) if isinstance(default, float) else default
    )


def _exactly(kind: type, saved: Any) -> Any:
    expect(type(saved) is kind, f"{kind.__name__}, not {saved!r:.40}")
    return saved
