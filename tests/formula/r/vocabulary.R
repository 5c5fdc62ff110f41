# R's value of each term in each row of data.csv. To renew both files: cd tests/formula/r; Rscript vocabulary.R
library(splines)
data <- data.frame(
  x = c(-2.5, -1.25, -0.15, 0, 0.15, 0.25, 0.35, 0.45, 0.5, 1.5, 2.5, 2.675, 3.05, 4, 7.125, 1000),
  z = c(3, 0.5, 1.5, 2, 9, 0.1, 4, 8, 1, 2.5, 6, 0.75, 5, 7, 1.25, 10),
  k = c(1, 2, 3, 0, 1, 2, 3, 0, -1, -7, 125, 135, 2, 1, 0, 3),
  t = rep(c(TRUE, FALSE, FALSE), length.out = 16),
  a = rep(c("u", "v", "w", "v"), 4),
  numerals = rep(c("1.5", "20"), 8),
  gaps = c(1, NA, 3, -1, NA, 2, 0, 5, 4, NA, 1, 2, 3, -2, 6, 7)
)
terms <- c(
  "log(z)", "log(x + 2)", "log(z, 3)", "log(z, base = 2)", "log(z, z + 1)", "log(base = 3, x = z)",
  "floor(log(abs(x) + 0.5, 10))", "log2(z)", "log10(z)", "log1p(z)", "log1p(t)", "exp(z)", "exp(t)", "exp(x > 0)",
  "expm1(z)", "sqrt(x)", "sqrt(t)", "abs(x)", "abs(k)", "sin(pi * x)", "cos(t)", "tan(z)", "tanh(x)", "floor(x)",
  "ceiling(x)", "sign(x)", "sign(t)", "round(x)", "round(x, 1)", "round(x, digits = 2)", "round(k, -1)",
  "round(k, 1)", "pmin(x, z)", "pmin(x, z, k)", "pmax(x, z, k, 2)", "pmax(t, x > 2)", "pmax(gaps, 0)", "pmax(x)",
  "ifelse(x > 0, z, k)", "ifelse(k, 1, 2)", "ifelse(no = z, yes = k, test = t)", "ifelse(t, x > 0, FALSE)",
  "ifelse(sqrt(x) > 1, 1, 0)", "ifelse(x > 0, log(x) > 1, FALSE)", "ifelse(t, sqrt(x) > 1, TRUE)",
  "ifelse(is.na(gaps), 0, gaps)", "ifelse(is.na(gaps), 0, ifelse(gaps > 1, 1, 2))", "ifelse(gaps > 1, 1, 2)",
  "ifelse(t, 'p', a)", "I(ifelse(t, x > 0, TRUE) + ifelse(t, TRUE, z > 2))", "is.na(gaps)",
  "as.numeric(t)", "as.numeric(numerals)", "as.numeric(x > 0)", "as.numeric(sqrt(x) > 1)",
  "I(k == 1 | t)", "I(t | k == 1)", "I(k == 1 | k == 2 & z > 1)", "I(x > 0 & z < 3 | a == 'u')", "I(k & t)",
  "I(k | x > 2)", "!t", "I(!t)", "I(!k)", "I(!x > 0 & t)", "I(t & !k == 1)", "I(k + 1 & t)", "I(t | TRUE & k > 1)",
  "I(sqrt(x) > 1)", "I(sqrt(x) != 2)", "I(sqrt(x) > 1 | t)", "I(sqrt(x) > 1 & t)", "I(!(sqrt(x) > 1))",
  "I(is.na(gaps) | gaps > 2)", "I((x > 2) + (z > 1))", "I((x > 2) - (z > 1))", "I((x > 0) * t)", "I(t + t + t)",
  "I((sqrt(x) > 1) + t)", "I(-t)", "I(t / (z > 0))", "I(t^2)", "I(2^t)", "I(t + TRUE)", "I(-x^2)", "I(2^-z)",
  "I(2^k)", "I((k + 8)^-1)", "I(k^20)", "I(z^2^0.5)", "I(k / 2)", "I(x - max(x))", "I(x / min(z))",
  "scale(z)", "scale(k)", "scale(t)", "scale(z, center = FALSE)", "scale(z, scale = FALSE)", "scale(z, FALSE, FALSE)",
  "scale(z, 1)", "scale(z, center = 2, scale = 4)", "scale(z, TRUE, 1)",
  "poly(z, 3)", "poly(k, degree = 2)", "poly(z, 3, raw = TRUE)", "bs(z, df = 5)", "bs(z, 4, degree = 2)",
  "bs(z, knots = c(2, 5))", "factor(a)", "as.factor(k)", "factor(a, levels = c('w', 'u', 'v'))"
)
cells <- lapply(terms, function(term) {
  frame <- suppressWarnings(model.frame(reformulate(term), data, na.action = na.pass))
  values <- model.matrix(attr(frame, "terms"), frame)[, -1, drop = FALSE]
  data.frame(term, column = seq_len(ncol(values)), t(unname(values)))
})
write.csv(data, "data.csv", row.names = FALSE)
write.csv(do.call(rbind, cells), "values.csv", row.names = FALSE)
