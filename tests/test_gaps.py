"""The gap splits are the published ones."""

import pytest

from add_nbs import load_uci
from add_nbs.experiments.accuracy.gaps import PUBLISHED, gap_split

# The sum of the test rows' numbers over all splits, in the files of cambridge-mlg/DUN.
SUMS = dict(yacht=85222, boston=484546, energy=762307, concrete=1472557, wine=4696240, kin8nm=89687954)
SUMS |= dict(power=61104845, naval=376258559, protein=3121291699)


@pytest.mark.uci
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_test_rows_are_the_published_ones(name):
    X = load_uci(name)[0]
    assert X.shape[1] == PUBLISHED[name][0]
    assert sum(int(gap_split(X, column)[1].sum()) for column in range(X.shape[1])) == SUMS[name]
