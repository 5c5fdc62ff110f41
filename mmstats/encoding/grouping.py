"""Groups and clusters, as codes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Ints
from mmstats.caching import cached_property
from mmstats.encoding.factors import Factor
from mmstats.encoding.frame_rows import FrameRows
from mmstats.encoding.kmeans import Segments
from mmstats.encoding.labels import Labels, Seen, in_order, merge_seen, plain, refuse_rounded
from mmstats.encoding.layout import Layout
from mmstats.encoding.matching import recoded
from mmstats.errors import DataError, LimitError
from mmstats.formula.limits import MAX_GROUPS


@dataclass(frozen=True, eq=False)
class Grouping:
    """Groups read from ``columns``, which have the titles ``names``, or else k-means ``segments``.

    The segments lie in the columns of ``layout``. ``ordered`` says that the fit read an ordered Categorical.
    Groups that were ``searched`` for are the levels of a ``rule``, or all the rows if none was found.
    """

    names: tuple[str, ...]
    values: tuple[Any, ...]
    columns: tuple[str, ...] = ()
    segments: Segments | None = None
    layout: Layout | None = None
    ordered: bool = False
    searched: bool = False
    rule: Factor | None = None

    @classmethod
    def of_segments(cls, segments: Segments, layout: Layout) -> "Grouping":
        """Segments as groups, labelled from 0."""
        return cls(("segment",), tuple(range(len(segments.centres))), segments=segments, layout=layout)

    @classmethod
    def of_rule(cls, rule: Factor | None) -> "Grouping":
        """What a search found."""
        if rule is None:
            return cls(("segment",), ("all rows",), searched=True)
        assert rule.binning is not None and rule.levels is not None
        return cls(
            rule.expression.columns, rule.levels, ordered=rule.binning.ordered, searched=True, rule=rule
        )

    def assign(self, rows: FrameRows, unseen: str) -> Ints:
        """Each row's group under the rule, coded as by `Factor.codes`."""
        return np.zeros(len(rows), dtype=np.intp) if self.rule is None else self.rule.codes(rows, unseen)

    def describe(self, groups: Iterable[int]) -> str:
        """The rule that some searched groups make together."""
        if self.rule is None or self.rule.binning is None:
            return "all rows"
        return self.rule.binning.condition(self.names[0], set(groups))

    @cached_property
    def index(self) -> pd.Index:
        """The group values, in the order of their codes."""
        if len(self.names) == 1:
            return _flat(self.values).rename(self.names[0])
        columns = [_flat(column) for column in zip(*self.values, strict=True)]
        levels = [_flat(in_order(Seen(column.unique(), None))) for column in columns]
        codes = [level.get_indexer_for(column) for level, column in zip(levels, columns, strict=True)]
        return pd.MultiIndex(levels, codes, names=self.names)

    def codes(self, rows: FrameRows, columns: Sequence[str], must_know: Bools, pooled: bool = False) -> Ints:
        """Each row's group, or -1. An unseen group in ``must_know`` is an error. If unseen groups are to be
        ``pooled``, so are labels of a type that could match no group."""
        known = zip(*self.values, strict=True) if columns[1:] else [self.values]
        parts = [
            recoded(rows.labels(name), list(dict.fromkeys(values)), f"Column {title!r}", pooled)
            for name, title, values in zip(columns, self.names, known, strict=True)
        ]
        labels = _joined(parts)
        codes = labels.positions(self.values)
        if (unseen := (codes < 0) & (labels.codes >= 0) & must_know).any():
            titles = ", ".join(map(repr, self.names))
            subject = f"Column {titles} has" if len(self.names) == 1 else f"Columns {titles} have"
            raise DataError(
                f"{subject} {labels.describe(unseen)}, which the fit never saw. "
                "Correct it, or pass unseen='pooled'."
            )
        return codes


def joint_labels(rows: FrameRows, columns: Sequence[str]) -> Labels:
    """One column's labels, or the tuples that several make."""
    return _joined([rows.labels(name) for name in columns])


def _joined(parts: Sequence[Labels]) -> Labels:
    if len(parts) == 1:
        return parts[0]
    present = np.flatnonzero(np.all([part.codes >= 0 for part in parts], axis=0))
    joint = np.zeros(len(present), dtype=np.intp)
    for part in parts:
        joint = pd.factorize(joint * len(part.values) + part.codes[present])[0]
    example = np.zeros(joint.max(initial=-1) + 1, dtype=np.intp)
    example[joint] = present
    codes = np.full(len(parts[0].codes), -1, dtype=np.intp)
    codes[present] = joint
    tuples = zip(*(part.values[part.codes[example]].tolist() for part in parts), strict=True)
    return Labels(codes, _flat(tuples))


def _flat(values: Iterable[Any]) -> pd.Index:
    """An index that keeps tuples as they are. Making a MultiIndex warns if their types differ."""
    return pd.Index(list(values), tupleize_cols=False)


def _check_count(count: int) -> None:
    if count > MAX_GROUPS:
        raise LimitError(
            f"groups has {count:,} different values, and the limit is {MAX_GROUPS:,}. Use coarser groups; "
            "if it marks related rows, pass it as clusters= instead."
        )


def survey_groups(columns: Sequence[str], rows: FrameRows) -> list[Seen]:
    """The groups of one partition, followed by the labels of each column if there are several."""
    for name in columns:
        refuse_rounded(rows.labels(name).values, f"groups ({name!r})")
    joint = joint_labels(rows, columns).seen()
    _check_count(len(joint.values))
    return [joint, *(rows.labels(name).seen() for name in columns if len(columns) > 1)]


def settle_groups(names: tuple[str, ...], read: tuple[str, ...], surveys: Sequence[list[Seen]]) -> Grouping:
    """All groups in order."""
    joint, *columns = (merge_seen(parts) for parts in zip(*surveys, strict=True))
    _check_count(len(joint.values))
    if not columns:
        return Grouping(names, in_order(joint), read, ordered=joint.ordered)
    ranks = [{value: rank for rank, value in enumerate(in_order(seen))} for seen in columns]
    groups = map(plain, joint.values.tolist())
    values = sorted(groups, key=lambda group: [rank[part] for rank, part in zip(ranks, group, strict=True)])
    return Grouping(names, tuple(values), read)


def hashed_clusters(labels: Labels) -> Ints:
    """Codes that agree between partitions, even where one holds as 7.0 what another holds as 7."""
    refuse_rounded(labels.values, "clusters")
    whole = (
        int(value) if isinstance(value, float) and value.is_integer() else value
        for value in labels.values.tolist()
    )
    text = np.array([str(value) for value in whole], dtype=object)
    return pd.util.hash_array(text, categorize=False).astype(np.intp)[labels.codes]


def numbered_clusters(labels: Labels) -> Ints:
    """Codes from 0 up, without gaps, in an order that ignores that of the rows."""
    refuse_rounded(labels.values, "clusters")
    seen = labels.seen()
    if labels.values.dtype == object:
        return labels.positions(in_order(seen))
    return seen.values.sort_values().get_indexer(labels.values)[labels.codes]
