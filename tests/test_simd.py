"""The kernels' normal generator: moments, tails and independence. Margins are 4.5 standard errors."""

import numpy as np
import pytest
from engine_checks import normals
from scipy import stats

MARGIN = 4.5


@pytest.fixture(scope="module")
def z():
    """(draws, numbers), as a fit uses them: many short arrays."""
    return np.stack([normals(12345, draw, 1600) for draw in range(5000)]).astype(float)


@pytest.mark.parametrize("power", range(1, 7))
def test_moments(z, power):
    mean, variance = stats.norm.moment(power), stats.norm.moment(2 * power) - stats.norm.moment(power) ** 2
    assert abs((z**power).mean() - mean) < MARGIN * np.sqrt(variance / z.size)


@pytest.mark.parametrize("edge", [2, 3, 4, 4.5])
@pytest.mark.parametrize("sign", [1, -1])
def test_tails(z, edge, sign):
    expected = z.size * stats.norm.sf(edge)
    assert abs((sign * z > edge).sum() - expected) < MARGIN * np.sqrt(expected)


def test_distribution(z):
    counts = np.bincount((stats.norm.cdf(z.ravel()) * 1000).astype(int), minlength=1000)
    assert stats.chisquare(counts).pvalue > 1e-4


def assert_independent(a, b):
    """Correlation of the values and of their squares, and the joint histogram."""
    a, b = a.ravel(), b.ravel()
    for power in (1, 2):
        assert abs(np.corrcoef(a**power, b**power)[0, 1]) < MARGIN / np.sqrt(a.size)
    edges = stats.norm.ppf(np.arange(1, 16) / 16)
    cells = np.searchsorted(edges, a) * 16 + np.searchsorted(edges, b)
    assert stats.chi2_contingency(np.bincount(cells).reshape(16, 16)).pvalue > 1e-4


@pytest.mark.parametrize("lag", [1, 2, 15, 16, 32])  # 16 apart are the two halves of a Box-Muller pair
def test_independence_within_a_draw(z, lag):
    assert_independent(z[:1000, :-lag], z[:1000, lag:])


@pytest.mark.parametrize("lag", [1, 3])
def test_independence_between_draws(z, lag):
    assert_independent(z[:1000], z[lag : 1000 + lag])


def test_independence_between_seeds():
    assert_independent(normals(0, 0, 10**6), normals(1, 0, 10**6))
    assert_independent(normals(0, 1, 10**6), normals(1, 0, 10**6))


def test_each_position_averages_to_zero_over_the_draws(z):
    assert stats.kstest(z.mean(0) * np.sqrt(len(z)), "norm").pvalue > 1e-4
