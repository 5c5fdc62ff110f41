# The predictions and processor seconds of mgcv's bam, or of lme4's random intercept for the factor f.
# Usage: Rscript shapes_peers.R bam|lme4 FILE OUTPUT, where FILE has a 0/1 y, a logical test, and the features.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(if (arguments[1] == "bam") "mgcv" else "lme4", character.only = TRUE))
d <- read.csv(arguments[2], stringsAsFactors = TRUE)
train <- d[d$test == 0, ]
features <- setdiff(names(d), c("y", "test"))

term <- function(name) {
  values <- length(unique(train[[name]]))
  if (is.factor(d[[name]]) || values < 4) name else sprintf("s(%s, bs = 'cr', k = %d)", name, min(values, 10))
}
seconds <- system.time(suppressWarnings(
  fit <- if (arguments[1] == "bam") {
    bam(reformulate(sapply(features, term), "y"), binomial, train, discrete = TRUE, select = TRUE, drop.unused.levels = FALSE)
  } else {
    glmer(reformulate(c(setdiff(features, "f"), "(1 | f)"), "y"), train, binomial, nAGQ = 0)
  }
))
mean <- suppressWarnings(predict(fit, d[d$test == 1, ], type = "response", allow.new.levels = TRUE))
write(c(seconds[["user.self"]] + seconds[["sys.self"]], mean), arguments[3], ncolumns = 1)
