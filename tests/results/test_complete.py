import numpy as np
import pytest
import statsmodels.formula.api as smf

import mmstats


@pytest.mark.parametrize("formula", ["bad ~ duration_months + age", "duration_months ~ age + bad"])
def test_models_completed_together_are_those_of_statsmodels(formula):
    credit = mmstats.datasets.load("german_credit")
    result = mmstats.fit(formula, credit, groups="checking_status", merge=False)
    result.remove_data()
    for group, label in result.assignment.items():
        model = result.models[label]
        alone = smf.glm(formula, credit[credit.checking_status == group], family=model.family).fit()
        np.testing.assert_allclose(
            [model.null_deviance, model.unpruned.deviance, model.unpruned.llf],
            [alone.null_deviance, alone.deviance, alone.llf],
            rtol=1e-7,
        )
