"""Each feature beside a peer, or else beside the plain work that it cannot do without."""

import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import mmstats
from benchmarks.speed.tools import SEED, analyse, on_one_thread, one_glm, seconds, simulate, with_responses
from mmstats.sklearn import MultimodelClassifier

SMALL, COLUMNS, GROUPS = 2000, 20, 20
NAMES = [f"x{j}" for j in range(COLUMNS)]
TERMS = " + ".join(NAMES)
FORMULA = f"y ~ {TERMS}"


def rows_of(size):
    return with_responses(simulate(size, COLUMNS, GROUPS, 3)[0])


def beside_glum(response, family, data, errors=False):
    formula = f"{response} ~ {TERMS}"
    theirs = {"gaussian": "normal", "tweedie": "tweedie (1.5)"}.get(family, family)
    peer = import_module("glum").GeneralizedLinearRegressor(
        family=theirs, alpha=0, formula=formula, robust=True
    )
    return partial(analyse, formula, data, family=family), partial(
        peer.fit, data, store_covariance_matrix=errors
    )


def negative_binomial(data):
    return (
        partial(analyse, f"visits ~ {TERMS}", data, family=name) for name in ("negative_binomial", "poisson")
    )


def clustered(data):
    def peer():
        return smf.glm(FORMULA, data, family=sm.families.Binomial()).fit(
            cov_type="cluster", cov_kwds={"groups": data.cluster}
        )

    return partial(analyse, FORMULA, data, clusters="cluster"), peer


def clustered_groups(data):
    return partial(analyse, FORMULA, data, "g", clusters="cluster"), partial(analyse, FORMULA, data, "g")


def nested_clusters(data):
    return clustered_groups(data.assign(cluster=data.cluster // GROUPS * GROUPS + data.g))


def beside_boosting(formula, groups, data):
    rows, peer = data[[*NAMES, "g", "y"]], HistGradientBoostingClassifier(random_state=0)
    return partial(mmstats.fit, formula, rows, groups), partial(peer.fit, rows.drop(columns="y"), rows.y)


def on_dask(data):
    return partial(analyse, FORMULA, dd.from_pandas(data, npartitions=8), "g"), partial(
        analyse, FORMULA, data, "g"
    )


def estimators(method, data):
    x, both = data[NAMES], (MultimodelClassifier(), LogisticRegression())
    if method == "fit":
        return (partial(each.fit, x, data.y) for each in both)
    return (partial(each.fit(x, data.y).predict_proba, x) for each in both)


def after_fits(ours, theirs, data):
    return partial(ours, mmstats.fit(FORMULA, data), data), partial(theirs, one_glm(FORMULA, data), data)


def predict(result, data):
    return result.predict(data)


def intervals(result, data):
    return result.get_prediction(data).summary_frame()


def measures(result, data):
    mean = result.predict(data)
    return [
        each(data.y, mean) for each in (metrics.roc_auc_score, metrics.brier_score_loss, metrics.log_loss)
    ]


def of_scorecard(work, data):
    result = mmstats.fit(f"y ~ {' + '.join(f'bins({name})' for name in NAMES)}", data)
    return partial(work, result, data), partial(result.predict, data)


def beside_the_fit(work, data):
    fit = partial(analyse, FORMULA, data, "g")
    return partial(work, fit()), fit


def saved(result):
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := Path(folder) / "model.json")
        return mmstats.load(path)


def reported(result):
    with tempfile.TemporaryDirectory() as folder:
        mmstats.report(result, Path(folder) / "report.html", validation=False)


def validated(groups, data):
    """The refits are those of each method in each fold, from rows that are ready."""
    methods = [{}, {"select": False}]
    if groups:
        grouped = [
            {"vary": "Intercept", "intercepts": "own"},
            {"merge": False, "shrink": False},
            {"merge": False},
            {},
        ]
        methods = [{}, *({"groups": groups, **each} for each in grouped)]
    folds = [data[data.index % 5 != fold] for fold in range(5)]
    return (
        partial(mmstats.cross_validate, mmstats.fit(FORMULA, data, groups), n_jobs=1),
        lambda: [mmstats.fit(FORMULA, rows, **options) for rows in folds for options in methods],
    )


def resampled(groups, data, times=20):
    half = data.sample(frac=0.5, random_state=SEED).reset_index(drop=True)
    return (
        partial(mmstats.stability, mmstats.fit(FORMULA, data, groups), resamples=times, n_jobs=1),
        lambda: [mmstats.fit(FORMULA, half, groups) for _ in range(times)],
    )


# The work, its peer, the rows at the large size, and what makes the two calls of some rows.
FEATURES = [
    *(
        (f"One {family} model", "glum", 1_000_000, partial(beside_glum, response, family))
        for response, family in {
            "normal": "gaussian",
            "y": "binomial",
            "claims": "poisson",
            "cost": "gamma",
            "premium": "tweedie",
        }.items()
    ),
    ("Negative binomial", "our Poisson fit", 1_000_000, negative_binomial),
    ("Clusters", "statsmodels", 200_000, clustered),
    ("20 groups, with clusters within them", "our fit without clusters", 200_000, nested_clusters),
    ("20 groups, with clusters across them", "our fit without clusters", 200_000, clustered_groups),
    ("`s(.)`", "scikit-learn's boosting", 200_000, partial(beside_boosting, "y ~ s(.)", None)),
    ("`bins(.)`", "scikit-learn's boosting", 200_000, partial(beside_boosting, "y ~ bins(.)", None)),
    (
        "`s(.)` with a search",
        "scikit-learn's boosting",
        200_000,
        partial(beside_boosting, "y ~ s(.)", mmstats.Search()),
    ),
    ("`MultimodelClassifier.fit`", "`LogisticRegression`", 1_000_000, partial(estimators, "fit")),
    ("Its `predict_proba`", "`LogisticRegression`", 1_000_000, partial(estimators, "predict_proba")),
    ("20 groups on Dask, in memory", "our fit on pandas", 1_000_000, on_dask),
    ("`predict`", "statsmodels", 1_000_000, partial(after_fits, predict, predict)),
    ("`get_prediction`", "statsmodels", 1_000_000, partial(after_fits, intervals, intervals)),
    (
        "`margins`",
        "statsmodels",
        200_000,
        partial(after_fits, lambda fit, _: fit.margins(), lambda fit, _: fit.get_margeff()),
    ),
    (
        "`evaluate`",
        "statsmodels' `predict` and three of scikit-learn's metrics",
        1_000_000,
        partial(after_fits, lambda fit, rows: fit.evaluate(rows), measures),
    ),
    (
        "`scorecard().score`",
        "our `predict`",
        1_000_000,
        partial(of_scorecard, lambda fit, rows: fit.scorecard().score(rows)),
    ),
    ("`reasons`", "our `predict`", 1_000_000, partial(of_scorecard, lambda fit, rows: fit.reasons(rows))),
    (
        "`anova`, `table` and `relativities`",
        "our fit",
        200_000,
        partial(beside_the_fit, lambda fit: (fit.anova(), mmstats.table([fit]), fit.relativities())),
    ),
    ("`to_sql`", "our fit", 200_000, partial(beside_the_fit, lambda fit: fit.to_sql())),
    ("`save` and `load`", "our fit", 200_000, partial(beside_the_fit, saved)),
    ("`report`, without validation", "our fit", 200_000, partial(beside_the_fit, reported)),
    ("`cross_validate`, one model", "its bare refits", 200_000, partial(validated, None)),
    ("`cross_validate`, 20 groups", "its bare refits", 200_000, partial(validated, "g")),
    ("`stability`, one model", "its bare refits", 200_000, partial(resampled, None)),
    ("`stability`, 20 groups", "its bare refits", 200_000, partial(resampled, "g")),
]


def features(chosen=FEATURES):
    for work, peer, rows, make in chosen:
        (ours, theirs), (large, beside) = (
            [seconds(each, repeats) for each in make(rows_of(size))]
            for size, repeats in ((SMALL, 5), (rows, 3))
        )
        yield work, peer, f"{ours / theirs:.2f}", f"{large / beside:.2f}", f"{rows:,}", f"{large:.2f}"


def unmerged(groups):
    data, formula = simulate(100 * groups, 5, groups, None)
    return partial(mmstats.fit, formula, data, "g", merge=False)


def first_use(fit, work):
    """A result keeps what it has worked out, so each run takes a new one."""
    return min(seconds(partial(work, fit()), 1) for _ in range(2))


def mixture_rows(size=2000):
    rng = np.random.default_rng(SEED)
    x = rng.normal(size=(size, 4))
    coefs = rng.normal(0, 2, (8, 5))[rng.integers(0, 8, size)]
    return pd.DataFrame(x).add_prefix("x").assign(y=rng.normal(coefs[:, 0] + np.vecdot(x, coefs[:, 1:])))


def growth():
    def row(work, ours, against, theirs):
        return work, f"{ours:.2f}", against, f"{ours / theirs:.2f}"

    fits = (
        partial(analyse, *simulate(100 * groups, 5, groups, None)[::-1], "g") for groups in (20_000, 2000)
    )
    yield row(
        "20,000 differing groups of 100 rows", seconds(next(fits), 2), "2,000 of them", seconds(next(fits))
    )
    pairs = [first_use(unmerged(groups), lambda result: result.comparisons) for groups in (1000, 500)]
    yield row("`comparisons` of 1,000 unmerged groups", pairs[0], "500 of them", pairs[1])
    fit = unmerged(2000)
    yield row(
        "`tidy()` of 2,000 unmerged groups",
        first_use(fit, lambda result: result.tidy()),
        "their fit",
        seconds(fit),
    )
    data = rows_of(200_000)
    for response, family in (("cost", "gamma"), ("premium", "tweedie")):
        for errors in (False, True):
            ours, peer = (seconds(each, 15) for each in beside_glum(response, family, data, errors))
            yield row(
                f"One {family} model, 200,000 × 20", ours, "glum" + " with standard errors" * errors, peer
            )
    data, formula = simulate(100_000, 200, GROUPS, 3)
    peer = seconds(partial(on_one_thread, one_glm, formula, data), 1)
    yield row(
        "20 groups with 200 features, 100,000 rows",
        seconds(partial(analyse, formula, data, "g"), 2),
        "one statsmodels GLM",
        peer,
    )
    mixture = partial(analyse, "y ~ .", mixture_rows(), components=8)
    yield row(
        "A mixture of 8 components, 2,000 rows",
        seconds(mixture, 2),
        "the same without its bootstrap",
        seconds(partial(mixture, control={"permutations": 1})),
    )
