# quantreg on the arrays in a folder: prints the seconds, and writes what it found to `found`.
suppressMessages(library(quantreg))
arguments <- commandArgs(trailingOnly = TRUE)
read <- function(name) readBin(file.path(arguments[1], name), "double", 1e8)
y <- read("y")
X <- matrix(read("X"), length(y), byrow = TRUE)
tau <- read("tau")
p <- ncol(X)

# Weights that are not negative and sum to 1, with the last written as 1 less the others.
on_simplex <- function(rows, tau) {
  rq.fit.fnc(X[rows, -p] - X[rows, p], y[rows] - X[rows, p],
             rbind(diag(p - 1), -1), c(rep(0, p - 1), -1), tau)$coefficients
}
jobs <- list(
  fit = function() on_simplex(seq_along(y), tau),
  rolling = function() {
    window <- read("window")
    sapply(window:length(y), function(end) sapply(tau, on_simplex, rows = (end - window + 1):end))
  },
  folds = function() {
    penalties <- matrix(read("penalties"), ncol = p, byrow = TRUE)
    fold <- seq_along(y) %% 5
    sapply(0:4, function(out) apply(penalties, 1, function(penalty) {
      rq.fit.lasso(X[fold != out, ], y[fold != out], tau, 2 * penalty)$coefficients
    }))
  },
  # Each row's limit is the last column. It finds the objective.
  crq = function() sapply(tau, function(level) {
    limit <- X[, p]
    fit <- suppressWarnings(crq.fit.pow(X[, -p], y, limit, level, left = FALSE))
    residuals <- y - pmin(X[, -p] %*% fit$coefficients, limit)
    sum(residuals * (level - (residuals < 0)))
  }),
  # The columns are weighted already, as in one draw of a bootstrap.
  grid = function() suppressWarnings(rq.fit.pfnb(X, y, tau))$coefficients,
  # The last column is endogenous. Each value of its coefficient takes a fit.
  inverse = function() sapply(tau, function(level) sapply(read("values"), function(value) {
    suppressWarnings(rq.fit.pfn(X[, -p], y - value * X[, p], level))$coefficients
  })),
  # Each column is one sample's x, and `responses` has its y. The smoothness is Schwarz's choice.
  rqss = function() {
    responses <- matrix(read("responses"), length(y), byrow = TRUE)
    sapply(seq_len(p), function(j) {
      data <- data.frame(x = X[, j], y = responses[, j])
      fits <- lapply(exp(seq(log(0.02), log(20), length = 16)), function(lambda) {
        suppressWarnings(rqss(y ~ qss(x, lambda = lambda), tau, data))
      })
      fitted(fits[[which.min(sapply(fits, AIC, k = -1))]])
    })
  }
)
seconds <- system.time(found <- jobs[[arguments[2]]]())[["elapsed"]]
writeBin(as.numeric(found), file.path(arguments[1], "found"))
cat(seconds, "\n")
