# Time quantreg's sparse solver on the arrays in a folder: prints the seconds and the loss.
suppressMessages(library(quantreg))
arguments <- commandArgs(trailingOnly = TRUE)
read <- function(name, type) readBin(file.path(arguments[1], name), type, 1e8)
tau <- as.numeric(arguments[2])
y <- read("y", "double")
columns <- read("columns", "integer") + 1L
X <- new("matrix.csr", ra = read("values", "double"), ja = columns,
         ia = read("starts", "integer") + 1L, dimension = c(length(y), max(columns)))
# Work space takes seconds to set up, so it gets the least that will do.
for (size in c(0, 10^(6:7), 4e7)) {
  room <- if (size) list(tmpmax = size, nnzlmax = size, nsubmax = size) else list()
  seconds <- system.time(
    fit <- try(suppressWarnings(rq.fit.sfn(X, y, tau, control = room)), silent = TRUE)
  )[["elapsed"]]
  if (is.list(fit) && fit$ierr %in% c(0, 17)) break  # 17: it replaced tiny pivots, and went on
}
cat(seconds, sprintf("%.17g", sum(fit$residuals * (tau - (fit$residuals < 0)))), "\n")
