"""Do German borrowers need a scorecard for each state of their current account?"""

import mmstats

credit = mmstats.datasets.load("german_credit")
result = mmstats.fit(
    "bad ~ duration_months + np.log(credit_amount) + age + installment_rate + dependents + housing",
    credit,
    groups="checking_status",
)
print(result.summary())

validation = mmstats.cross_validate(result)
print("", *validation.verdict.sentences, sep="\n")
print(f"\nThe full report is in {mmstats.report(result, 'report.html', validation=validation)}.")
