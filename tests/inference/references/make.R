# Writes data.csv and expected.json in the working directory: Rscript make.R
library(sandwich)
library(clubSandwich)
library(brglm2)

set.seed(1)
n <- 60
d <- data.frame(x = round(rlnorm(n), 2), z = round(rnorm(n), 2), t = rep(c(1, 0), c(9, n - 9)))
d$c <- sort(sample(12, n, replace = TRUE))
d$w <- sample(4, n, replace = TRUE)
d$y <- round(d$z + rnorm(12)[d$c] + rnorm(n) * sqrt(d$x), 2)
d$cost <- round(rgamma(n, 2, 2 / exp(0.4 * d$z)), 3) + 0.001
d$count <- rnbinom(n, 2, mu = exp(1 + 0.3 * d$z))
d$s <- rbinom(n, 10, rbeta(n, 3, 5))
d$f <- 10 - d$s
d$event <- rbinom(n, 1, plogis(d$z)) * (1 - d$t)
d$rare <- rpois(n, 1) * (1 - d$t)
write.csv(d, "data.csv", row.names = FALSE)

tight <- glm.control(1e-14, 200)
fits <- list(
  gaussian = glm(y ~ x + z + t, gaussian, d, control = tight),
  gamma = glm(cost ~ x + z + t, Gamma("log"), d, control = tight),
  poisson = glm(count ~ x + z + t, poisson, d, control = tight),
  probit = glm(cbind(s, f) ~ x + z + t, binomial("probit"), d, control = tight)
)
types <- c(HC0 = "HC0", HC1 = "HC1", HC2 = "HC2", HC3 = "HC3")
errors <- lapply(fits, function(fit) lapply(types, function(type) sqrt(diag(vcovHC(fit, type)))))

small <- function(cluster) {
  found <- coef_test(lm(y ~ x + z + t, d), "CR2", cluster = cluster)
  list(se = found$SE, df = found$df_Satt, p = found$p_Satt)
}
joint <- Wald_test(lm(y ~ x + z + t, d), constrain_zero(2:3), "CR2", cluster = d$c, test = "HTZ")

quasi <- function(fit) list(coef = coef(fit), se = coef(summary(fit))[, 2], p = coef(summary(fit))[, 4])
firth <- function(formula, family) {
  fit <- glm(formula, family, d, method = "brglmFit", type = "MPL_Jeffreys", epsilon = 1e-12, maxit = 1000)
  list(coef = coef(fit), se = sqrt(diag(vcov(fit))))
}
likelihood <- function(fit) list(llf = as.numeric(logLik(fit)), null_deviance = fit$null.deviance)

jsonlite::write_json(list(
  errors = errors, rows = small(seq_len(n)), clusters = small(d$c), joint = list(df = joint$df_denom, p = joint$p_val),
  quasipoisson = quasi(glm(cost ~ x + z + t, quasipoisson, d, control = tight)),
  quasibinomial = quasi(glm(cbind(s, f) ~ x + z + t, quasibinomial, d, control = tight)),
  firth = list(
    binomial = firth(event ~ x + z + t, binomial), probit = firth(event ~ x + z + t, binomial("probit")),
    poisson = firth(rare ~ x + z + t, poisson)
  ),
  likelihood = list(
    gamma = likelihood(fits$gamma), null = likelihood(glm(cost ~ 1, Gamma("log"), d, control = tight)),
    origin = likelihood(glm(count ~ 0 + z + offset(log(w)), poisson, d, control = tight))
  )
), "expected.json", digits = 10, auto_unbox = TRUE, pretty = TRUE)
