# Seconds for lme4 with uncorrelated random slopes and for glmtree on the ordered groups.
# Usage: Rscript peers.R FILE FAMILY, where FILE has y, g, off and the standardised columns x1, x2, ...
suppressMessages({
  library(lme4)
  library(partykit)
})
arguments <- commandArgs(trailingOnly = TRUE)
d <- read.csv(arguments[1], stringsAsFactors = TRUE)
family <- get(arguments[2])()
columns <- paste(grep("^x", names(d), value = TRUE), collapse = " + ")
seconds <- function(work) system.time(suppressMessages(suppressWarnings(work)))[["elapsed"]]

mixed <- seconds(glmer(
  as.formula(sprintf("y ~ %s + (%s || g)", columns, columns)), d, family, offset = off, nAGQ = 0,
  control = glmerControl(optimizer = "nloptwrap", calc.derivs = FALSE)
))
tree <- seconds({
  pooled <- glm(as.formula(paste("y ~", columns)), family, d, offset = off)
  d$rank <- as.ordered(reorder(d$g, residuals(pooled, "response")))
  glmtree(as.formula(sprintf("y ~ %s | rank", columns)), d, family = family, offset = off)
})
cat(mixed, tree, "\n")
