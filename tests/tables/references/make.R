# Writes data.csv and expected.json. Run it in this folder: Rscript make.R
suppressMessages(for (name in c("car", "emmeans", "sandwich", "clubSandwich", "MASS", "lme4", "mgcv", "partykit", "flexmix", "broom", "jsonlite")) {
  library(name, character.only = TRUE)
})
set.seed(18)
n <- 600
d <- data.frame(
  x = round(rnorm(n), 3), age = sample(18:80, n, TRUE), f = sample(c("a", "b", "c"), n, TRUE, c(0.2, 0.5, 0.3)),
  g = sample(sprintf("g%02d", 1:12), n, TRUE), h = sample(c("u", "v"), n, TRUE), t = round(runif(n, 0.2, 2), 2), w = sample(1:3, n, TRUE),
  zip = sample(110, n, TRUE)
)
centre <- as.integer(factor(d$g))
eta <- with(d, 0.5 * x + 0.4 * (f == "b") * x - 0.3 * (f == "c") + (age - 45)^2 / 1500 - 0.3)
d$y <- rbinom(n, 1, plogis(eta + rnorm(12, 0, 0.7)[centre] + rnorm(12, 0, 0.5)[centre] * d$x))
d$n <- rnbinom(n, size = 3, mu = d$t * exp(eta))
d$cost <- round(rgamma(n, 2, 2 / exp(eta + 5)), 1)
d$z <- round(eta + rnorm(n), 3)
d$s <- rbinom(n, 5, pnorm(eta))
d$e <- 5 - d$s
d$by_zip <- round(d$x + rnorm(110)[d$zip] + rnorm(12)[centre] + rnorm(n), 3)
d$split <- round(d$x * ifelse(d$h == "u", 1, -1) + rnorm(n), 3)
d$mixed <- round(ifelse(runif(n) < plogis(d$z), 2 + 2 * d$x, -2 - d$x) + rnorm(n, 0, 0.5), 3)
d$by_g <- round(ifelse(centre %% 3 == 0, 2 * d$x, -d$x) + rnorm(n), 3)
write.csv(d, "data.csv", row.names = FALSE)

control <- glm.control(1e-12, 100)
fit <- function(formula, family, ...) do.call(glm, list(as.formula(formula), family, d, control = control, ...))
columns <- function(table, names) setNames(as.data.frame(table)[names], names(names))

families <- list(y = binomial(), n = poisson(), cost = Gamma("log"), z = gaussian())
terms <- lapply(setNames(nm = names(families)), function(response) {
  fits <- lapply(c("x", "x + f", "x * f + age + I(age^2)"), function(right) fit(paste(response, "~", right), families[[response]]))
  free <- response %in% c("cost", "z")
  last <- function(table) setNames(as.list(table[[ncol(table)]]), rownames(table))
  list(
    nested = do.call(anova, c(fits, test = if (free) "F" else "LRT"))[-1, c("Df", "Deviance", if (free) "Pr(>F)" else "Pr(>Chi)")],
    type2 = last(Anova(fits[[3]], test.statistic = if (free) "F" else "LR")),
    drop1 = setNames(as.list(with(drop1(fits[[3]]), Deviance - Deviance[1])), rownames(drop1(fits[[3]])))[-1]
  )
})
logistic <- fit("y ~ x * f + age + I(age^2)", binomial())
wald <- Anova(logistic, test.statistic = "Wald")

over_rows <- function(...) ref_grid(logistic, counterfactuals = "f", ...)
shifted <- function(name, by) {
  step <- 1e-4
  low <- high <- d
  low[[name]] <- d[[name]] - step
  high[[name]] <- d[[name]] + step
  x <- model.matrix(delete.response(terms(logistic)), rbind(low, high))
  side <- rep(1:2, each = n)
  grid <- emmobj(coef(logistic), vcov(logistic), list(row = 1:n, side = 1:2), x, df = Inf, tran = "logit")
  weights <- lapply(split(seq_len(n), by), function(rows) (rep(seq_len(n), 2) %in% rows) * c(-1, 1)[side] / (2 * step * length(rows)))
  columns(contrast(regrid(grid), weights), c(estimate = "estimate", std_error = "SE"))
}
margins <- list(
  f = columns(contrast(emmeans(over_rows(), "f"), "trt.vs.ctrl", adjust = "none"), c(estimate = "estimate", std_error = "SE")),
  age = shifted("age", "all"), x = shifted("x", "all"), x_by_h = shifted("x", d$h)
)

rates <- fit("n ~ relevel(factor(f), 'b') + h + offset(log(t))", poisson())
ratios <- function(model) setNames(as.data.frame(unname(exp(cbind(coef(model), confint.default(model))))), c("estimate", "conf_low", "conf_high"))
plain <- fit("y ~ x", binomial())
mixture <- function(formula, ...) {
  found <- stepFlexmix(formula, data = d, k = 2, nrep = 5, verbose = FALSE, control = list(tolerance = 1e-10, iter.max = 2000), ...)
  coefs <- parameters(found)[1:2, ]
  as.vector(coefs[, order(coefs[2, ])])
}
mixed <- function(model) list(fixef = unname(fixef(model)), se = unname(sqrt(diag(as.matrix(vcov(model))))), fitted = unname(fitted(model)), x = coef(model)[[1]]$x)
crossed <- lmer(by_zip ~ x + (1 | zip) + (1 | g), d)
intercepts <- glmer(y ~ x + (1 | g), d, binomial)
new <- data.frame(x = c(-1, 2), g = "new")
from_r <- list(
  glm = coef(plain), probit = coef(fit("cbind(s, e) ~ x", binomial("probit"))), exposure = coef(fit("n ~ x + offset(log(t))", poisson())),
  quasi = sqrt(diag(vcov(fit("n ~ x", quasipoisson())))), negative_binomial = with(glm.nb(n ~ x, d), c(coefficients, 1 / theta)),
  weights = sqrt(diag(vcov(fit("z ~ x", gaussian(), weights = d$w)))), hc3 = sqrt(diag(vcovHC(plain, "HC3"))),
  cr2 = coef_test(lm(z ~ x, d), "CR2", cluster = d$g)$p_Satt, lmlist = coef(lmList(z ~ x | g, d))$x,
  gam = fitted(gam(z ~ s(age), data = d, select = TRUE, method = "REML")),
  glmtree = names(which.min(strucchange::sctest(glmtree(split ~ x | factor(h) + age, d), 1)["p.value", ])),
  flexmix = mixture(mixed ~ x), flexmix_groups = mixture(by_g ~ x | g), flexmix_gate = mixture(mixed ~ x, concomitant = FLXPmultinom(~z)),
  confint = as.vector(confint.default(plain)), response = predict(plain, new, type = "response"), link = predict(plain, new),
  new_levels = predict(intercepts, new, allow.new.levels = TRUE, type = "response"),
  tidy = tidy(plain)$p.value, glance = unlist(glance(plain)[c("deviance", "AIC", "logLik")]), augment = augment(plain, type.predict = "response")$.fitted[1:5],
  update = coef(update(plain, ~ . + f - x)), ranef = ranef(crossed)$zip[[1]]
)
write_json(
  list(
    terms = terms, wald = setNames(as.list(wald[[3]]), rownames(wald)), margins = margins, rates = ratios(rates), odds = ratios(fit("y ~ f + x", binomial())),
    negative_binomial = anova(glm.nb(n ~ x, d), glm.nb(n ~ x + f, d))[2, "Pr(Chi)"], from_r = lapply(from_r, unname),
    slopes = mixed(glmer(y ~ x + (x || g), d, binomial)), intercepts = mixed(intercepts), crossed = mixed(crossed)
  ),
  "expected.json",
  digits = 9, auto_unbox = TRUE, dataframe = "columns"
)
