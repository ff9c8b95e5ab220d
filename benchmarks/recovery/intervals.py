"""95% intervals that allow for both sources of noise: the training seed, and the choice of held-out items."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def paired_interval(ours, theirs):
    """Of the mean difference between two `[seeds, items]` tables of scores. A seed fixes the rows for both.

    With one seed, it covers only the noise of the items.
    """
    differences = np.asarray(ours, dtype=float) - np.asarray(theirs, dtype=float)
    means = [x for x in (differences.mean(1), differences.mean(0)) if len(x) > 1]
    counts = np.array([len(x) for x in means])
    # Each variance holds the residual noise, so their sum counts it twice, and the interval errs on the wide side.
    variances = np.array([x.var(ddof=1) for x in means]) / counts
    mean, variance = float(differences.mean()), variances.sum()
    if variance == 0:
        return Interval(mean, mean, mean)
    degrees_of_freedom = variance**2 / (variances**2 / (counts - 1)).sum()  # Welch and Satterthwaite's
    margin = float(stats.t.ppf(0.975, degrees_of_freedom)) * math.sqrt(variance)
    return Interval(mean, mean - margin, mean + margin)
