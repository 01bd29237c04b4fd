"""One color for each role, from Okabe and Ito's color-blind-safe palette."""

TEACHER = "#2F8FD0"
STUDENT = "#E69F00"
GENERATED = "#009E73"
REAL = "#CC79A7"
BASELINE = "#8C8C8C"
WARNING = "#D55E00"

# Categorical colors for series without a role, such as runs and losses.
SERIES = (STUDENT, "#7B61C9", "#56B4E9", WARNING, GENERATED, REAL)
# RGB stops of the diverging colormap.
NEGATIVE, ZERO, POSITIVE = (84, 39, 136), (247, 247, 247), (179, 88, 6)
