"""Each kind of format-1 file as format 2. It works on the files' own values, and uses no record of today's.

Format 1 was a dump of the records of release 0.1.0. Of those that it could mention again as ``{"=": n}``,
only the outcomes of tests are needed twice.
"""

from itertools import combinations

import numpy as np
from scipy import linalg

from mmstats.saving.format1_context import (
    Context,
    Fields,
    Saved,
    read_record,
    saved_covariance,
    saved_directions,
)
from mmstats.saving.format1_encoding import decode


def migrate(document: Saved) -> Fields:
    """The "model" and "inference" sections. Arrays are left as NumPy's."""
    record, kind = document["record"], document["kind"]
    old = Context(record["context"])
    if kind in ("model", "component"):
        model, inference = old.scoring([read_record(record["fit"]).coefs]), {"groups": record["groups"]}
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


def _multilevel(old: Context, record: Saved) -> tuple[Fields, Fields]:
    fit, options, outcomes = record["fit"], old.saved["options"], list[Fields]()

    def outcome(saved: Saved) -> Fields:
        if "=" not in saved:
            outcomes.append(vars(read_record(saved)))
        return outcomes[saved.get("=", -1)]

    def tested(saved: Saved) -> Fields:
        return {name: decode(value) for name, value in saved.items() if name != "outcome"} | {
            "test": outcome(saved["outcome"])
        }

    partition, count, assignment = fit["partition"], old.totals.count, decode(fit["assignment"])
    fits, estimates = list(map(read_record, fit["models"])), list(map(read_record, fit["estimates"]))
    intervals, first = read_record(fit["intervals"]), int(old.basis.has_constant)
    df = (
        max(count.sum() - old.width * len(fits), 1)
        if old.family in ("gaussian", "gamma", "tweedie", "inverse_gaussian")
        else np.inf
    )

    def posterior(g: int) -> Fields:
        found = {
            "coefs": old.user(intervals.means[g]),
            "cov": saved_covariance(old.to_user, intervals.covs[g]),
        }
        own = (
            {"df": df, "lone": old.lone_among(old.totals.lines[g])}
            if g >= 0
            else {"df": max(len(count) - 1, 1)}
        )
        return found | own | {"dispersion": intervals.dispersions[g]}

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
        "tree": partition["tree"] and vars(read_record(partition["tree"])),
        "exact": partition["exact"],
        "posteriors": list(map(posterior, range(len(count) * of_groups))),
        "unseen": posterior(-1),
        "information": _information(old, fit),
        "slope_sets": np.argsort(np.argsort(leaders))[sets.ravel()],
        "not_estimable": [np.flatnonzero(groups & (count > old.width)).tolist() for groups in blind.T],
        "separated": np.flatnonzero(decode(fit["separated"])).tolist(),
    }
    groups = {"assignment": [f"M{m + 1}" for m in assignment], "pooled": old.named(decode(fit["unseen"]))}
    return old.scoring(one.coefs for one in fits) | groups, inference


def _information(old: Context, fit: Saved) -> Fields:
    """What `power` needs."""
    options, count, assignment = old.saved["options"], old.totals.count, decode(fit["assignment"])
    estimates, intervals = list(map(read_record, fit["estimates"])), read_record(fit["intervals"])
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
        dispersions = np.divide(own, precision, out=np.full_like(own, np.nan), where=precision > 0)[
            assignment
        ]
        df_resid = (
            np.array([one.df for one in estimates])[assignment]
            * count
            / np.bincount(assignment, count)[assignment]
        )
    added = {"dispersions": dispersions, "df": np.column_stack([df_resid] * 2), "slopes": old.width - first}
    return vars(read_record(fit["information"])) | added


def _mixture(old: Context, record: Saved) -> tuple[Fields, Fields]:
    fit, parts = record["fit"], record["fit"]["components"]
    mixture, unpruned, gating = (read_record(fit[name]) for name in ("mixture", "unpruned", "gating"))
    fits, estimates = ([read_record(part[name]) for part in parts] for name in ("model", "estimate"))
    shares, known = np.array([part["proportion"] for part in parts]), vars(read_record(fit["identification"]))
    squares = shares @ (mixture.coefs - np.average(mixture.coefs, axis=0, weights=shares)) ** 2
    spread = np.array([squares[term["start"] : term["stop"]].mean() for term in old.working])
    gate = linalg.block_diag(1.0, gating.matrix)
    gate[0, 1:] = -gating.centre @ gating.matrix
    tests, pairs = [vars(read_record(test)) for test in fit["tests"]], []
    for (i, a), (j, b) in combinations(enumerate(estimates), 2):
        test, gap, cov = tests[len(parts) - 2], a.coefs - b.coefs, a.cov + b.cov
        statistic = gap @ np.linalg.pinv(cov, 1e-13, True) @ gap if np.isfinite(cov).all() else np.nan
        outcome = {"statistic": statistic, "df": len(gap), "log_p": test["log_p"]}
        pairs.append({"first": i, "second": j, "test": outcome, "log_p_adjusted": test["log_p_adjusted"]})
    one = linalg.block_diag(old.to_user, np.zeros((0, unpruned.log_dispersion.shape[1])), gate)
    each = np.eye(len(parts))
    inference = old.several(fits, estimates, spread, False) | {
        **{
            name: decode(fit[name])
            for name in ("llf", "log_evidence", "converged", "emptied", "met_collapse", "trace")
        },
        **{name: [vars(read_record(item)) for item in fit[name]] for name in ("starts", "merges")},
        **{"perfect": known.pop("perfect"), "identification": known, "tests": tests, "pairs": pairs},
        **{"proportions": shares, "gate_rank": gate.shape[1]},
        "models": [
            old.model(part["model"], part["estimate"], None, part, part["rows"] / old.totals.rows.sum())
            for part in parts
        ],
        "joint": {
            "coefs": np.hstack([old.user(unpruned.coefs), unpruned.gate @ gate.T]).ravel(),
            "cov": saved_covariance(np.kron(each, one), decode(fit["cov"])),
            "lone": saved_directions(
                np.kron(each, np.vstack([old.lone, np.zeros((len(gate), old.lone.shape[1]))]))
            ),
        },
    }
    names = (old.saved["design"]["gating_layout"] or {"columns": []})["columns"]
    gates = [dict(zip(names, row[1:], strict=True)) | {"Intercept": row[0]} for row in mixture.gate @ gate.T]
    model = old.scoring(mixture.coefs) | {"gate": {f"M{number}": row for number, row in enumerate(gates, 1)}}
    return model if fit["of_groups"] is None else model | {
        "membership": decode(fit["of_groups"]).T
    }, inference
