"""What the numeric code knows about a formula.

The working coordinates, in which units and reference levels no longer show.

Take ``y ~ x + g + x:g``, where ``g`` has three levels. Working column 0 is the constant. ``x`` becomes one
centred column of variance 1, and ``g`` two such columns, uncorrelated. ``x:g`` is first freed of ``x`` and
``g``, so that it is judged by what it adds, and then whitened too. Recoding a term only rotates its working
columns, and a prior with one precision a term cannot see a rotation.

A term may bring the shape of its prior instead, as a factor and a curve do. Each part of that prior becomes a
working term, which is freed of the earlier parts, and scaled to an average variance of 1.

A collinear set becomes two working terms: its combination, and the remainder uncorrelated with that.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from scipy import linalg

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block
from mmstats.engine.linalg import inverse_root
from mmstats.engine.moments import Moments
from mmstats.runtime.lazy import cached_property


@dataclass(frozen=True)
class Span:
    """Columns ``start:stop`` of the design matrix, which stay or go together.

    ``parents`` holds the positions of all terms that are marginal to this one, the intercept aside:
    ``a`` and ``b`` for ``a:b``, ``x`` for ``I(x**2)``. ``variables`` holds the data columns that it reads.
    ``numeric`` is true when it involves no factor. The intercept is the term named "Intercept".
    One that is ``shared`` never differs between groups.
    """

    name: str
    start: int
    stop: int
    parents: tuple[int, ...] = ()
    variables: tuple[str, ...] = ()
    numeric: bool = True
    shared: bool = field(default=False, repr=False)

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.stop - self.start


@dataclass(frozen=True)
class Chain:
    """The user's coefficients in these ``columns`` of a ``term`` rise, or fall if ``direction`` is -1. Column
    -1 stands for 0."""

    term: int
    columns: tuple[int, ...]
    direction: int


# A column is taken for a combination of earlier ones when they leave less than this share of its variance.
_ALIAS = 1e-12
# A smaller share of a part of a prior is what rounding leaves once the earlier parts are taken out.
_LEFT_OVER = 1e-7
# So many columns are enough for BLAS to reach its speed.
_BAND = 16


# The name of a set's second working term. No term of a formula can be spelt so.
REMAINDER = "<remainder>"


@dataclass(frozen=True)
class CollinearSet:
    """``weights`` carry the signs, apply to the standardised ``columns``, and sum to 1 in absolute value.
    ``correlation`` is that of the set's least correlated pair. A set is not ``combined`` if the response
    clearly tells its members apart, or if it has more of them than half the rows."""

    columns: tuple[int, ...]
    weights: tuple[float, ...]
    correlation: float
    combined: bool = True


# Given the columns' correlations and the columns that may be combined.
SetFinder = Callable[[Floats, list[int]], list[CollinearSet]]
# By term, the parts of its prior, each as its columns × directions of equal variance.
PriorRoots = Mapping[int, Sequence[Floats]]


@dataclass(frozen=True)
class Basis:
    """Working columns are ``(x − centre) @ matrix``, with column 0 set to 1 if ``has_constant``.

    The user's coefficients are ``origin + to_user @ w``: w = 0 is the null model, whose linear predictor is
    ``base``. ``sources[t]`` holds the user's terms behind working term ``t``. ``aliased`` holds the user's
    columns that earlier ones determine; their coefficients are 0.
    """

    centre: Floats
    matrix: Floats
    to_user: Floats
    origin: Floats
    base: float
    has_constant: bool
    terms: tuple[Span, ...]
    sources: tuple[tuple[int, ...], ...]
    aliased: tuple[int, ...]
    sets: tuple[CollinearSet, ...]

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    @property
    def shared_columns(self) -> Bools:
        """Those of the terms that never differ between groups."""
        return np.repeat([term.shared for term in self.terms], [term.width for term in self.terms])

    def columns(self, x: Floats, out: Floats | None = None) -> Floats:
        """The working columns of a design matrix. ``out`` may be a part of that very matrix."""
        centred, working = (x - self.centre).T, np.empty((self.width, len(x))) if out is None else out.T
        for span, used in self._bands:
            if used is None:
                np.multiply(self.matrix.diagonal()[span, None], centred[span], out=working[span])
            else:
                np.matmul(self.matrix[used, span].T, centred[used], out=working[span])
        working[: self.has_constant] = 1
        return working.T

    def rebase(self, block: Block) -> Block:
        """The block in working coordinates. The original must not be used again."""
        return block.rewritten(self.columns, self.width, self.base)

    def user_coefs(self, coefs: Floats) -> Floats:
        """Coefficients, or rows of them, in the user's units."""
        return self.origin + coefs @ self.to_user.T

    def terms_of(self, source: int) -> list[int]:
        """The working terms of one of the user's, the constant aside."""
        return [t for t, own in enumerate(self.sources) if source in own and t >= self.has_constant]

    def columns_of(self, source: int) -> Ints:
        """Their columns."""
        spans = (range(self.terms[t].start, self.terms[t].stop) for t in self.terms_of(source))
        return np.array([column for span in spans for column in span], dtype=np.intp)

    @cached_property
    def _bands(self) -> list[tuple[slice, slice | None]]:
        """Runs of working columns, each with the run of the user's that it reads, or None if it only rescales
        those in the same places. Most terms read only their own."""
        bands: list[tuple[slice, slice | None]] = []
        for span in (slice(start, min(start + _BAND, self.width)) for start in range(0, self.width, _BAND)):
            read, places = np.nonzero(self.matrix[:, span])
            rescales = span.stop <= len(self.matrix) and np.array_equal(read, places + span.start)
            used = slice(read[0], read[-1] + 1) if len(read) else slice(0)
            bands.append((span, None if rescales else used))
        return bands


def learn_basis(
    moments: Moments,
    terms: Sequence[Span],
    count: float,
    base: float,
    find_sets: SetFinder | None = None,
    apart: Collection[int] = (),
    roots: PriorRoots | None = None,
    aliases: Bools | bool = False,
) -> Basis:
    """Build the working coordinates. The terms ``apart`` are never combined. Some columns may be known
    ``aliases``."""
    width = len(moments.mean)
    wide = width > count
    centre, cov = moments.mean, moments.cov
    relations = find_relations(cov, wide, aliases)
    constant = _constant(relations, moments)
    if constant is None:
        centre, cov = np.zeros(width), cov + np.outer(centre, centre)
        relations = find_relations(cov, wide, aliases)
    scale = np.sqrt(np.diag(cov))
    scale = np.where(scale > 0, scale, 1)
    corr = cov / np.outer(scale, scale)
    term_of = np.repeat(np.arange(len(terms)), [term.width for term in terms])
    own = [[j for j in range(term.start, term.stop) if j not in relations] for term in terms]
    parents = [set(term.parents) for term in terms]
    for column, relation in relations.items():
        # A factor nested in another, as towns in regions, is judged by what it adds to that one.
        involved = np.flatnonzero(np.abs(relation * scale) > 1e-6 * scale[column])
        parents[term_of[column]] |= {t for t in term_of[involved].tolist() if t != term_of[column] and own[t]}
    parents = [chosen if own[t] else set() for t, chosen in enumerate(parents)]

    sets = (
        []
        if find_sets is None
        else find_sets(corr, _combinable(terms, own, parents, moments, {*apart, *(roots or ())}))
    )
    pieces = _pieces(terms, own, parents, corr, sets, term_of.tolist())
    for t, parts in (roots or {}).items():
        if at := [place for place, piece in enumerate(pieces) if piece.sources == (t,)]:
            span = slice(terms[t].start, terms[t].stop)
            pieces[at[0] : at[0] + 1] = _shaped(pieces[at[0]], corr[:, span] * scale[span], parts)
    if constant is not None:
        source = tuple(dict.fromkeys(term_of[constant[1] != 0].tolist()))
        pieces.insert(0, _Piece("Intercept", source, set(), np.zeros((width, 1))))

    matrix = np.hstack([np.zeros((width, 0)), *(piece.matrix for piece in pieces)]) / scale[:, None]
    to_user, origin = matrix, np.zeros(width)
    if constant is not None:
        to_user, origin = matrix - np.outer(constant[1], centre @ matrix), base * constant[1]
        to_user[:, 0] = constant[1]
    return Basis(
        centre=centre,
        matrix=matrix,
        to_user=to_user,
        origin=origin,
        base=0.0 if constant is None else base,
        has_constant=constant is not None,
        terms=_working_terms(pieces, first=int(constant is not None)),
        sources=tuple(piece.sources for piece in pieces),
        aliased=tuple(j for j in relations if constant is None or j != constant[0]),
        sets=tuple(sets),
    )


@dataclass(frozen=True)
class _Piece:
    """A working term in the making: ``matrix`` turns standardised columns into its own."""

    name: str
    sources: tuple[int, ...]
    parents: set[int]
    matrix: Floats
    shared: bool = False


def find_relations(
    cov: Floats, wide: bool, aliases: Bools | bool = False, least: Floats | None = None
) -> dict[int, Floats]:
    """For each column that earlier ones determine, the combination of columns that has no variance.

    With more columns than rows every late column is such a one, so only constants are reported.
    Some may be known ``aliases``. ``least`` is the variance that another must keep, if not the usual share of
    its own.
    """
    width = len(cov)
    least = np.where(aliases, np.inf, _ALIAS * np.diag(cov) if least is None else least)
    relations = {}
    lower = np.zeros((width, 0 if wide else width))
    kept: list[int] = []
    for j in range(width):
        k = len(kept)
        left = cov[j, j] - lower[j, :k] @ lower[j, :k]
        if left <= least[j]:
            relation = np.zeros(width)
            relation[j] = 1
            if kept and cov[j, j] > 0:
                slopes = linalg.solve_triangular(lower[kept, :k], lower[j, :k], lower=True, trans="T")
                relation[kept] = -slopes * (slopes**2 * np.diag(cov)[kept] > 1e-16 * cov[j, j])
            relations[j] = relation
        elif not wide:
            lower[j:, k] = (cov[j:, j] - lower[j:, :k] @ lower[j, :k]) / np.sqrt(left)
            kept.append(j)
    return relations


def _constant(relations: dict[int, Floats], moments: Moments) -> tuple[int, Floats] | None:
    """The first column that completes a constant, and the combination of columns that equals 1."""
    size = np.abs(moments.mean) + np.sqrt(np.diag(moments.cov))
    for column, relation in relations.items():
        value = relation @ moments.mean
        if abs(value) > 1e-6 * (np.abs(relation) @ size):
            return column, relation / value
    return None


def _combinable(
    terms: Sequence[Span],
    own: list[list[int]],
    parents: list[set[int]],
    moments: Moments,
    apart: Collection[int],
) -> list[int]:
    """Columns that could be noisy copies: not dummies, bases or functions of one shared variable."""
    uses = Counter(variable for term in terms for variable in term.variables)
    barred = set(apart).union(*parents)
    return [
        term.start
        for t, term in enumerate(terms)
        if term.numeric
        and own[t] == [term.start] == [term.stop - 1]
        and not (t in barred or parents[t] or moments.two_valued[term.start])
        and all(uses[variable] == 1 for variable in term.variables)
    ]


def _pieces(
    terms: Sequence[Span],
    own: list[list[int]],
    parents: list[set[int]],
    corr: Floats,
    sets: list[CollinearSet],
    term_of: list[int],
) -> list[_Piece]:
    def piece(name: str, sources: tuple[int, ...], columns: list[int], directions: Floats) -> _Piece:
        within = directions.T @ corr[np.ix_(columns, columns)] @ directions
        root = inverse_root(within)
        matrix = np.zeros((len(corr), root.rank))
        matrix[columns] = directions @ root.inverse[:, len(within) - root.rank :]
        return _Piece(name, sources, parents[sources[0]], matrix)

    set_of = {column: found for found in sets if found.combined for column in found.columns}
    pieces = []
    for t, term in enumerate(terms):
        if term.start not in set_of and own[t]:
            earlier = [j for parent in sorted(parents[t]) for j in own[parent]]
            directions = np.eye(len(own[t]))
            if earlier:
                slopes = np.linalg.lstsq(
                    corr[np.ix_(earlier, earlier)], corr[np.ix_(earlier, own[t])], 1e-15
                )[0]
                directions = np.vstack([directions, -slopes])
            pieces.append(piece(term.name, (t,), own[t] + earlier, directions))
        elif own[t] and term.start == set_of[term.start].columns[0]:
            columns, weights = list(set_of[term.start].columns), np.array(set_of[term.start].weights)
            sources = tuple(term_of[j] for j in columns)
            rest = linalg.null_space((corr[np.ix_(columns, columns)] @ weights)[None])
            pieces += [
                piece("combination", sources, columns, weights[:, None]),
                piece(REMAINDER, sources, columns, rest),
            ]
    return [piece for piece in pieces if piece.matrix.shape[1]]


def _shaped(whole: _Piece, cov: Floats, parts: Sequence[Floats]) -> list[_Piece]:
    """A whitened term as the parts of its prior. ``cov`` is between the standardised columns and its own."""
    left = np.eye(whole.matrix.shape[1])
    found: list[_Piece] = []
    # Of a part that other terms determine only rounding is left, so its size is taken before they are freed.
    sized = [(whole.matrix.T @ (own := cov @ root), np.linalg.norm(own) / len(cov)) for root in parts]
    # Whatever the parts miss, as the constant of a formula without an intercept, comes last.
    for part, size in [*sized, (left, 0)]:
        axes, sizes, _ = np.linalg.svd(left.T @ part)
        if rank := np.count_nonzero(sizes > _LEFT_OVER * max(np.linalg.norm(part), size)):
            matrix = (
                whole.matrix @ left @ (axes[:, :rank] * sizes[:rank] / np.sqrt(np.mean(sizes[:rank] ** 2)))
            )
            found.append(replace(whole, matrix=matrix, shared=bool(found)))
            left = left @ axes[:, rank:]
    return found


def along_shapes(
    basis: Basis, cov: Floats, shapes: Mapping[int, Floats], with_rest: bool = True
) -> tuple[Basis, Floats]:
    """The basis in which each of these terms of the user's is one column, its shape, and perhaps a shared
    rest; and the matrix that makes its columns of the old ones. A shape is a vector of working coefficients,
    and ``cov`` that of the working columns."""
    pieces: list[_Piece] = []
    columns = np.eye(basis.width)
    for t, (term, sources) in enumerate(zip(basis.terms, basis.sources, strict=True)):
        parents = {basis.sources[parent][0] for parent in term.parents}
        piece = _Piece(term.name, sources, parents, columns[:, term.start : term.stop], term.shared)
        if sources[0] not in shapes or t < basis.has_constant:
            pieces.append(piece)
        elif not term.shared:
            own, shape = columns[:, basis.columns_of(sources[0])], shapes[sources[0]]
            rest = own @ linalg.null_space((shape @ cov @ own)[None])
            rest = rest @ inverse_root(rest.T @ cov @ rest, 0).inverse
            pieces.append(replace(piece, matrix=shape[:, None] / np.sqrt(shape @ cov @ shape)))
            pieces += [replace(piece, matrix=rest, shared=True)] * bool(rest.size and with_rest)
    change = np.hstack([piece.matrix for piece in pieces])
    terms, origins = _working_terms(pieces, int(basis.has_constant)), tuple(piece.sources for piece in pieces)
    return replace(
        basis, matrix=basis.matrix @ change, to_user=basis.to_user @ change, terms=terms, sources=origins
    ), change


def _working_terms(pieces: list[_Piece], first: int) -> tuple[Span, ...]:
    places = defaultdict(list)
    for t, piece in enumerate(pieces[first:], first):
        places[piece.sources[0]].append(t)
    edges = np.cumsum([0, *(piece.matrix.shape[1] for piece in pieces)]).tolist()
    parents = (tuple(sorted(t for parent in piece.parents for t in places[parent])) for piece in pieces)
    return tuple(
        Span(piece.name, start, stop, own, shared=piece.shared)
        for piece, (start, stop), own in zip(pieces, pairwise(edges), parents, strict=True)
    )
