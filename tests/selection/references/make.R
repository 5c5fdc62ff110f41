# Writes lmer.json: lme4's REML fits of towns.csv, a simulation. Run it from this folder.
library(lme4)
towns <- read.csv("towns.csv")
describe <- function(factors) {
  fit <- lmer(reformulate(c("x", "size", sprintf("(1 | %s)", factors)), "y"), towns)
  sprintf(
    '"%s": {"estimate": [%s], "std_error": [%s], "variance": [%s], "fitted": [%s]}', paste(factors, collapse = " "),
    toString(fixef(fit)), toString(sqrt(diag(vcov(fit)))), toString(unlist(VarCorr(fit))[factors]),
    toString(signif(head(fitted(fit), 20), 6))
  )
}
fits <- sapply(list("town", c("town", "county"), c("town", "agent")), describe)
writeLines(sprintf("{%s}", paste(fits, collapse = ",\n ")), "lmer.json")
