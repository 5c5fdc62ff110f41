# Writes glmer.json: lme4's fixed effects for trial.csv. Run it from this folder.
library(lme4)
trial <- read.csv("trial.csv")
fixed <- function(fit) sprintf('{"estimate": [%s], "std_error": [%s]}', toString(fixef(fit)), toString(sqrt(diag(vcov(fit)))))
writeLines(sprintf('{"binary": %s,\n "normal": %s}',
  fixed(glmer(event ~ treated + age + size + (1 | centre), trial, binomial)),
  fixed(lmer(score ~ treated + age + size + (1 | centre), trial))), "glmer.json")
