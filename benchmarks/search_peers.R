# The column on which glmtree would first split each sample, or "none".
# Usage: Rscript search_peers.R FILE FAMILY, where FILE has a run, y, x1 to x3 and the candidates.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(partykit))
d <- read.csv(arguments[1], stringsAsFactors = TRUE)
candidates <- setdiff(names(d), c("run", "y", "x1", "x2", "x3"))
formula <- as.formula(paste("y ~ x1 + x2 + x3 |", paste(candidates, collapse = " + ")))

for (sample in split(d, d$run)) {
  # With alpha = 0 it runs the tests and stops, without trying the 2^49 splits of a factor of 50 levels.
  tree <- glmtree(formula, sample, family = get(arguments[2]), alpha = 0, minsize = 100)
  p <- strucchange::sctest(tree, 1)["p.value", ]
  cat(if (min(p) <= 0.05) names(which.min(p)) else "none", "\n")
}
