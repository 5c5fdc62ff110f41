"""Each kind of format-1 file as format 2. It works on the files' own values, and uses no record of today's.

Format 1 was a dump of the records of release 0.1.0. It held coefficients in working coordinates: in the
user's units they are ``origin + to_user @ coefs``. A record that it had written once could be mentioned again
as ``{"=": n}``. Outside the design, only the outcomes of tests need to be looked up in that way.
"""

from collections.abc import Iterable, Mapping
from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import linalg

from mmstats.saving.format1_encoding import decode, migrate_design

Saved = Mapping[str, Any]
Fields = dict[str, Any]
_ROUNDING = 1e-7
_WITH_DISPERSION = ("gaussian", "gamma", "tweedie", "inverse_gaussian")
_WITH_ZEROS = ("binomial", "poisson", "negative_binomial", "tweedie")


def migrate_format1(document: Saved) -> Fields:
    """The "model" and "inference" sections. Arrays are left as NumPy's."""
    record, kind = document["record"], document["kind"]
    old = _Context(record["context"])
    if kind in ("model", "component"):
        model, inference = old.scoring([_namespace(record["fit"]).coefs]), {"groups": record["groups"]}
        inference["models"] = [old.model(record["fit"], record["estimate"], record["groups"], record)]
        # A component's totals were its share of all the groups' together.
        old.share_totals(record["context"]["design"]["grouping"])
    else:
        model, inference = (_multilevel if kind == "multilevel" else _mixture)(old, record)
    options = record["context"]["options"] | {"precision": dict(record["context"]["options"]["precision"])}
    return {
        "model": model,
        "inference": inference | {"options": options, "columns": old.columns(), "totals": old.group_totals()},
    }


def _namespace(saved: Saved) -> SimpleNamespace:
    """A saved record that holds no other record, with its values decoded."""
    return SimpleNamespace(**{name: decode(value) for name, value in saved.items()})


def _saved_directions(matrix: np.ndarray) -> Fields | None:
    listed = [[(int(j), column[j]) for j in np.flatnonzero(column)] for column in matrix.T if column.any()]
    return {"columns": len(matrix), "directions": listed[: len(matrix)]} if listed else None


def _saved_covariance(to_user: np.ndarray, cov: np.ndarray) -> Fields | None:
    if not np.isfinite(cov).all():
        return None
    sd = np.sqrt(np.maximum(np.diag(cov), 1e-300))
    values, axes = np.linalg.eigh(cov / sd / sd[:, None])
    root = to_user @ (sd[:, None] * axes * np.sqrt(np.maximum(values, 0)))
    return {"root": linalg.qr(root.T, mode="r")[0].T}


class _Context:
    """What all the models of a fit had in common, and the translation of each."""

    def __init__(self, saved: Saved) -> None:
        self.saved, design = saved, saved["design"]
        self.names, self.terms = design["layout"]["columns"], design["layout"]["terms"]
        self.working, self.sets = saved["basis"]["terms"], saved["basis"]["sets"]
        self.basis = _namespace(
            {name: value for name, value in saved["basis"].items() if name not in ("terms", "sets")}
        )
        self.totals, self.moments = _namespace(saved["totals"]), _namespace(saved["moments"])
        self.to_user, self.sd = self.basis.to_user, np.sqrt(np.diag(self.moments.cov))
        self.family, self.width = saved["family"]["name"], self.to_user.shape[1]
        # Each of the user's terms, beside each working term that stands for it.
        pairs = [(source, t) for t, sources in enumerate(self.basis.sources) for source in sources]
        self.sources = np.array(pairs, int).reshape(-1, 2).T
        self.lone = self._lone_directions()

    def scoring(self, coefs: Iterable[np.ndarray]) -> Fields:
        design, family = self.saved["design"], self.saved["family"]
        return {
            "family": family
            | {"shape_estimated": family["shape"] != design["outcome"]["family"].get("shape")},
            "encoding": migrate_design(design),
            "coefficients": {f"M{number}": self.named(row) for number, row in enumerate(coefs, 1)},
        }

    def user_coefs(self, coefs: np.ndarray) -> np.ndarray:
        return self.basis.origin + coefs @ self.to_user.T

    def named(self, coefs: np.ndarray) -> Fields:
        return dict(zip(self.names, self.user_coefs(coefs), strict=True))

    def share_out(self, values: np.ndarray) -> np.ndarray:
        term, working = self.sources
        return np.bincount(term, (values / np.bincount(working))[working], len(self.terms))

    def columns(self) -> Fields:
        basis, mean, cov = self.basis, self.moments.mean, self.moments.cov
        varies = self.sd > 0
        columns = {
            "rank": self.width,
            "has_constant": basis.has_constant,
            "aliased": basis.aliased,
            "mean": mean,
            "sd": self.sd,
            "indicator": varies & np.isclose(self.sd**2, mean * (1 - mean), atol=0),
            "sets": self.sets,
            "lone": np.flatnonzero(self.lone.any(axis=1)).tolist(),
        }
        if np.isnan(cov).any():
            # Large fits kept only the variances. Their aliased columns are still not estimable.
            return columns | {"aliases": _saved_directions(np.eye(len(mean))[:, basis.aliased])}
        values, axes = np.linalg.eigh(
            cov[np.ix_(varies, varies)] / np.outer(self.sd[varies], self.sd[varies])
        )
        vif = np.full(len(mean), np.nan)
        vif[varies] = axes**2 @ (1 / np.maximum(values, 1e-16))
        low, high = values[[0, -1]] if varies.any() else (1, 1)
        second = cov if basis.has_constant else cov + np.outer(mean, mean)
        inverse = np.linalg.pinv(basis.matrix.T @ second @ basis.matrix, hermitian=True)
        working = second[basis.aliased] @ basis.matrix @ inverse
        working[:, : basis.has_constant] = mean[basis.aliased, None]
        return columns | {
            "vif": np.where(vif > 1e12, np.inf, vif),
            "condition_number": np.sqrt(high / low) if low > 1e-13 * high else np.inf,
            "aliases": _saved_directions(np.eye(len(mean))[:, basis.aliased] - self.to_user @ working.T),
        }

    def share_totals(self, grouping: Saved | None) -> None:
        """Divide totals that are of all the groups together equally among them."""
        n_groups = 1 if grouping is None else len(grouping["values"])
        if len(self.totals.count) != n_groups:
            self.totals = SimpleNamespace(
                **{name: np.full(n_groups, part[0] / n_groups) for name, part in vars(self.totals).items()}
            )

    def group_totals(self) -> Fields:
        totals, unknown = self.totals, np.full(len(self.totals.count), np.nan)
        has_exposure = "exposure" in dict(self.saved["design"]["role_columns"])
        return {name: getattr(totals, name) for name in ("lines", "rows", "count", "weight")} | {
            "events": totals.response if self.family in _WITH_ZEROS else unknown,
            "mean": totals.weighted_response / totals.weight,
            "exposure": totals.exposure if has_exposure else unknown,
        }

    def relevance(self, variances: np.ndarray, edf: np.ndarray, factors: np.ndarray) -> Fields:
        term, working = self.sources
        rank = np.where(variances > 0, np.nan_to_num(factors, nan=-1e300), -1e301)
        main, order = np.full(len(self.terms), -1), np.lexsort((-working, rank[working]))
        main[term[order]] = working[order]
        kept, learned = (main >= 0) & (variances[main] > 0), variances[np.isfinite(variances)]
        remainders = (
            t for t, part in enumerate(self.working) if part["name"] == "<remainder>" and variances[t] > 0
        )
        differing = {self.terms[self.basis.sources[t][0]]["start"] for t in remainders}
        return {
            "status": np.select([kept, main >= 0], ["kept", "dropped"], "aliased").tolist(),
            "precision": np.divide(1, variances[main], out=np.full(len(main), np.inf), where=kept),
            "edf": self.share_out(edf),
            "log_bayes_factor": np.where(main >= 0, factors[main], 0),
            "enough": [each["combined"] and each["columns"][0] not in differing for each in self.sets],
            "alike": bool(
                len(learned) > 5 and learned.min() > 0 and np.mean(learned == np.median(learned)) > 0.5
            ),
        }

    def is_perfect(self, deviance: float, groups: Any = slice(None)) -> bool:
        totals = self.totals
        if self.family != "gaussian":
            return bool(self.family in _WITH_DISPERSION and deviance <= 1e-13 * totals.weight.sum())
        scatter = totals.weighted_square.sum() - totals.weighted_response.sum() ** 2 / totals.weight.sum()
        return bool(deviance <= 1e-20 * max(scatter, 0) + 1e-28 * totals.weighted_square[groups].sum())

    def model(
        self, saved: Saved, estimate: Saved | None, groups: list[int] | None, more: Saved, share: float = 1
    ) -> Fields:
        """``more`` has the unpruned fit and the null model. A component has its ``share`` of the rows."""
        members = slice(None) if groups is None else groups
        total = SimpleNamespace(
            **{name: values[members].sum() * share for name, values in vars(self.totals).items()}
        )

        def measures(fit: SimpleNamespace) -> Fields:
            names = ("dispersion", "llf", "deviance", "pearson", "log_evidence", "passes", "converged")
            relevance = self.relevance(fit.variances, fit.edf, fit.log_bayes_factors)
            return {name: getattr(fit, name) for name in names} | {
                "relevance": relevance,
                "perfect": self.is_perfect(fit.deviance, members),
            }

        fit, unpruned, null = _namespace(saved), estimate and _namespace(estimate), decode(more.get("null"))
        return {
            "lines": np.round(total.lines),
            "rows": total.rows,
            "count": total.count,
            "events": total.response,
            "mean": total.weighted_response / total.weight,
            "measures": measures(fit),
            "estimate": unpruned and self._estimate(unpruned, total.lines),
            "is_unpruned": bool(unpruned and np.array_equal(fit.coefs, unpruned.coefs)),
            "unpruned": more["unpruned"] and measures(_namespace(more["unpruned"])),
            "null": null and dict(zip(("intercept", "llf", "deviance"), null, strict=True)),
        }

    def several(
        self,
        fits: list[SimpleNamespace],
        estimates: list[SimpleNamespace],
        spread: np.ndarray,
        one_prior: bool,
    ) -> Fields:
        """The fields that groups and mixtures have in common."""
        factors = [fit.log_bayes_factors for fit in fits]
        precisions = [
            np.linalg.pinv(one.cov, hermitian=True).trace()
            for one in estimates
            if not np.isnan(one.cov).any()
        ]
        return {
            "relevance": self.relevance(
                np.max([fit.variances for fit in fits], axis=0),
                np.sum([fit.edf for fit in fits], axis=0),
                factors[0] if one_prior else np.sum(factors, axis=0),
            ),
            "spread": np.sqrt(
                self.share_out(spread * [term["stop"] - term["start"] for term in self.working])
            ),
            "length": max(np.linalg.norm(fit.coefs) for fit in fits),
            "precision": sum(precisions) / max(len(precisions), 1) / self.width,
        }

    def lone_among(self, lines: float, null: np.ndarray | None = None) -> Fields | None:
        """The lone directions of so many lines, as far as they can be told without the rows."""
        if lines <= self.width:
            return {"columns": len(self.names), "directions": [[(j, 1.0)] for j in range(len(self.names))]}
        if not self.lone.size:
            return None
        return _saved_directions(self.lone if null is None else np.hstack([self.lone, null]))

    def _estimate(self, old: SimpleNamespace, lines: float) -> Fields:
        null = self.to_user @ old.null
        null[np.abs(null) <= _ROUNDING * np.linalg.norm(self.to_user, axis=1, keepdims=True)] = 0
        moved = np.abs(self.to_user @ old.escape) * self.sd
        separating = np.flatnonzero(
            (moved > 0.1 * moved.max()) & (moved.max() > 1e-3 * np.abs(old.escape).max())
        )
        return {
            "coefs": self.user_coefs(old.coefs),
            "cov": _saved_covariance(self.to_user, old.cov),
            "dispersion": old.dispersion,
            "df": np.inf if old.df_tests is None else old.df_tests,
            "cov_type": "HC3" if old.cov_type == "overdispersed" else old.cov_type,
            "converged": old.converged,
            "not_estimable": _saved_directions(null),
            "separating": separating.tolist() if old.separated else None,
            "lone": self.lone_among(lines, null),
        }

    def _lone_directions(self) -> np.ndarray:
        """The lone directions that the moments show: of a column that is zero in all lines but one, and of a
        reference level that has one line."""
        mean, lines, unit = self.moments.mean, self.totals.lines.sum(), np.arange(len(self.names))
        single = (self.sd > 0) & np.isclose(self.sd**2, mean**2 * (lines - 1), rtol=1e-6, atol=0)
        directions = [1.0 * (unit == j) for j in np.flatnonzero(single)]
        for term in self.terms:
            inside = (unit >= term["start"]) & (unit < term["stop"])
            if (
                self.names[0] == "Intercept"
                and not term["numeric"]
                and np.isclose((1 - mean[inside].sum()) * lines, 1)
            ):
                directions.append(1.0 * (unit == 0) - inside)
        return np.array(directions).reshape(-1, len(unit)).T


def _multilevel(old: _Context, record: Saved) -> tuple[Fields, Fields]:
    fit, options, outcomes = record["fit"], old.saved["options"], list[Fields]()

    def outcome(saved: Saved) -> Fields:
        if "=" not in saved:
            outcomes.append(vars(_namespace(saved)))
        return outcomes[saved.get("=", -1)]

    def tested(saved: Saved) -> Fields:
        return {name: decode(value) for name, value in saved.items() if name != "outcome"} | {
            "test": outcome(saved["outcome"])
        }

    partition, count, assignment = fit["partition"], old.totals.count, decode(fit["assignment"])
    fits, estimates = list(map(_namespace, fit["models"])), list(map(_namespace, fit["estimates"]))
    intervals, first = _namespace(fit["intervals"]), int(old.basis.has_constant)
    df = max(count.sum() - old.width * len(fits), 1) if old.family in _WITH_DISPERSION else np.inf

    def posterior(g: int) -> Fields:
        """Group g's estimate or, for -1, that of a group that the fit never saw."""
        return {
            "coefs": old.user_coefs(intervals.means[g]),
            "cov": _saved_covariance(old.to_user, intervals.covs[g]),
            "dispersion": intervals.dispersions[g],
            "df": df if g >= 0 else max(len(count) - 1, 1),
            "lone": old.lone_among(old.totals.lines[g]) if g >= 0 else None,
        }

    blind = np.logical_or.reduceat(decode(fit["blind"]), [term["start"] for term in old.terms], axis=1)
    squares = np.nansum(
        (np.bincount(assignment, count) - [one.rank for one in estimates])
        * [one.dispersion for one in estimates]
    )
    models = zip(fit["models"], fit["estimates"], partition["parts"], record["models"], strict=True)
    of_groups = options["shrink"] and options["cov_type"] not in ("HC0", "cluster")
    _, leaders, sets = np.unique(
        [one.coefs[first:] for one in fits], axis=0, return_index=True, return_inverse=True
    )
    inference = old.several(fits, estimates, decode(fit["spread"]), options["shrink"]) | {
        "models": [old.model(*parts) for parts in models],
        "llf": sum(one.llf for one in fits),
        "log_evidence": decode(fit["log_evidence"]),
        "converged": all(one.converged for one in fits),
        "perfect": old.is_perfect(squares),
        # These four stand in the order in which their outcomes were numbered.
        "steps": list(map(tested, partition["steps"])),
        "overall": fit["overall"] and outcome(fit["overall"]),
        "shown": list(map(tested, record["shown"])),
        "pairs": record["pairs"] and list(map(tested, record["pairs"])),
        "tree": partition["tree"] and vars(_namespace(partition["tree"])),
        "exact": partition["exact"],
        "posteriors": list(map(posterior, range(len(count)))) if of_groups else [],
        "unseen": posterior(-1),
        "information": _information(old, fit),
        "slope_sets": np.argsort(np.argsort(leaders))[sets.ravel()],
        "not_estimable": [np.flatnonzero(groups & (count > old.width)).tolist() for groups in blind.T],
        "separated": np.flatnonzero(decode(fit["separated"])).tolist(),
    }
    groups = {"assignment": [f"M{m + 1}" for m in assignment], "pooled": old.named(decode(fit["unseen"]))}
    return old.scoring(one.coefs for one in fits) | groups, inference


def _information(old: _Context, fit: Saved) -> Fields:
    """Each group's information, dispersion and degrees of freedom, from which `power` is worked out."""
    options, count, assignment = old.saved["options"], old.totals.count, decode(fit["assignment"])
    estimates, intervals = list(map(_namespace, fit["estimates"])), _namespace(fit["intervals"])
    first = int(old.basis.has_constant)
    variances = np.array([np.diag(estimate.cov) for estimate in estimates])
    inverse = 1 / np.where(variances > 0, variances, np.inf)
    precision = np.column_stack(
        [inverse[:, :first].sum(axis=1), inverse[:, first:].sum(axis=1) / max(old.width - first, 1)]
    )
    dispersions = np.column_stack([intervals.dispersions[:-1]] * 2)
    df_resid = np.maximum(count - old.width, 1)
    if options["cov_type"] in ("HC0", "cluster"):
        # Under a sandwich, a group has the variance that its model's estimate shows.
        own = np.column_stack([np.bincount(assignment, part) for part in decode(fit["information"]["own"]).T])
        of_models = np.divide(own, precision, out=np.full_like(own, np.nan), where=precision > 0)
        dispersions, df = of_models[assignment], np.array([one.df for one in estimates])[assignment]
        df_resid = df * count / np.bincount(assignment, count)[assignment]
    added = {"dispersions": dispersions, "df": np.column_stack([df_resid] * 2), "slopes": old.width - first}
    return vars(_namespace(fit["information"])) | added


def _mixture(old: _Context, record: Saved) -> tuple[Fields, Fields]:
    fit, parts = record["fit"], record["fit"]["components"]
    mixture, unpruned, gating = (_namespace(fit[name]) for name in ("mixture", "unpruned", "gating"))
    fits, estimates = ([_namespace(part[name]) for part in parts] for name in ("model", "estimate"))
    shares, known = np.array([part["proportion"] for part in parts]), vars(_namespace(fit["identification"]))
    squares = shares @ (mixture.coefs - np.average(mixture.coefs, axis=0, weights=shares)) ** 2
    spread = np.array([squares[term["start"] : term["stop"]].mean() for term in old.working])
    gate = linalg.block_diag(1.0, gating.matrix)
    gate[0, 1:] = -gating.centre @ gating.matrix
    tests, pairs = [vars(_namespace(test)) for test in fit["tests"]], []
    for (i, a), (j, b) in combinations(enumerate(estimates), 2):
        test, gap, cov = tests[len(parts) - 2], a.coefs - b.coefs, a.cov + b.cov
        statistic = gap @ np.linalg.pinv(cov, 1e-13, True) @ gap if np.isfinite(cov).all() else np.nan
        outcome = {"statistic": statistic, "df": len(gap), "log_p": test["log_p"]}
        pairs.append({"first": i, "second": j, "test": outcome, "log_p_adjusted": test["log_p_adjusted"]})
    to_user = linalg.block_diag(old.to_user, np.zeros((0, unpruned.log_dispersion.shape[1])), gate)
    identity = np.eye(len(parts))
    lone = np.vstack([old.lone, np.zeros((len(gate), old.lone.shape[1]))])
    copied = ("llf", "log_evidence", "converged", "emptied", "met_collapse", "trace")
    inference = old.several(fits, estimates, spread, False) | {
        **{name: decode(fit[name]) for name in copied},
        **{name: [vars(_namespace(item)) for item in fit[name]] for name in ("starts", "merges")},
        "perfect": known.pop("perfect"),
        "identification": known,
        "tests": tests,
        "pairs": pairs,
        "proportions": shares,
        "gate_rank": gate.shape[1],
        "models": [
            old.model(part["model"], part["estimate"], None, part, part["rows"] / old.totals.rows.sum())
            for part in parts
        ],
        "joint": {
            "coefs": np.hstack([old.user_coefs(unpruned.coefs), unpruned.gate @ gate.T]).ravel(),
            "cov": _saved_covariance(np.kron(identity, to_user), decode(fit["cov"])),
            "lone": _saved_directions(np.kron(identity, lone)),
        },
    }
    names = (old.saved["design"]["gating_layout"] or {"columns": []})["columns"]
    gates = [dict(zip(names, row[1:], strict=True)) | {"Intercept": row[0]} for row in mixture.gate @ gate.T]
    model = old.scoring(mixture.coefs) | {"gate": {f"M{number}": row for number, row in enumerate(gates, 1)}}
    if fit["of_groups"] is not None:
        model["membership"] = decode(fit["of_groups"]).T
    return model, inference
