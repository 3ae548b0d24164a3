"""A subset of the sweep: each method and precision, with seeds that have exposed bugs."""

import pytest
from sweep.cases import draw_case, draw_program
from sweep.evaluation import Outcome, evaluate_case

REGRESSION_SEEDS = {
    2: [],
    9: [],
    10: [],
    15: [3, 13],
    29: [],
    33: [1],
    38: [],
    58: [2, 3],
    63: [4, 5],
    68: [],
    94: [16, 21],
    95: [11],
    99: [19],
    132: [7],
    185: [14, 15],
    282: [23],
}


@pytest.mark.parametrize("number", REGRESSION_SEEDS)
@pytest.mark.slow
def test_fits_meet_accuracy_guarantee(number):
    program = draw_program(number)
    program = program._replace(grad=number in (33, 94, 185))  # Derivatives compile slowly.
    results = [
        evaluate_case(program, draw_case(program, [number, seed]))
        for seed in {0, 1, 2, 3, 6, 7, *REGRESSION_SEEDS[number]}
    ]
    assert not [r for r in results if r.outcome in (Outcome.INCORRECT, Outcome.INCONCLUSIVE)]
    # Only float32 with counts near a million may fail in the guaranteed range of λ.
    failures = [result for result in results if result.outcome == Outcome.FAILED]
    assert number == 99 or not any(result.must_converge for result in failures)
