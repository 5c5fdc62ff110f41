# The processor seconds of a logistic glmtree in which every column is a feature and a candidate.
# Usage: Rscript search_tree.R FILE, where FILE has the response y.
suppressMessages(library(partykit))
d <- read.csv(commandArgs(trailingOnly = TRUE)[1], stringsAsFactors = TRUE)
columns <- setdiff(names(d), "y")
# It fails on the 2^40 splits of a larger factor.
candidates <- columns[sapply(d[columns], nlevels) <= 30]
formula <- as.formula(paste("y ~", paste(columns, collapse = " + "), "|", paste(candidates, collapse = " + ")))
cat(system.time(suppressWarnings(glmtree(formula, d, family = binomial)))[["user.self"]])
