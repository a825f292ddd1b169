import pytest
import torch

from flatsharp.toy import OBJECTIVES
from flatsharp.training import ToyData

CASES = [  # the objective and which minimum; top eigenvalue, trace, determinant, condition number
    ("sphere", 0, 2, 4, 4, 1),
    ("rosenbrock", 0, 1001.601, 1002, 400, 2508.010),
    ("rastrigin", 0, 396.784, 793.568, 157437.682, 1),
    ("beale", 0, 48.980, 49.281, 14.766, 162.473),
    ("booth", 0, 18, 20, 36, 9),
    ("three_hump_camel", 0, 4.414, 6, 7, 2.784),
    ("himmelblau", 0, 82.284, 108, 2116, 3.200),
    ("himmelblau", 1, 80.550, 145.390, 5222.894, 1.242),
    ("himmelblau", 2, 133.786, 204.500, 9460.562, 1.892),
    ("himmelblau", 3, 105.419, 134.110, 3024.536, 3.674),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def test_hessian_at_a_global_minimum(case):
    objective = OBJECTIVES[case[0]]
    point = objective.minima[case[1]]
    low, top = torch.linalg.eigvalsh(objective.hessian(point)).tolist()
    assert [top, low + top, low * top, top / low] == pytest.approx(case[2:], abs=6e-4)
    assert objective(torch.tensor(point, dtype=torch.float64)) == pytest.approx(0, abs=1e-9)


def test_both_splits_are_standardised_by_the_training_targets():
    raw, standard = (ToyData("beale", 200, standardised).load() for standardised in (False, True))
    mean, sigma = raw.train.targets.mean(), raw.train.targets.std(correction=0)
    torch.testing.assert_close(standard.test.targets, (raw.test.targets - mean) / sigma)
    assert 3.4 < raw.train.inputs.abs().max() <= 3.5
    assert not torch.equal(raw.train.inputs, raw.test.inputs)
