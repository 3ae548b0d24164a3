"""`python tests/sweep [NUMBER ...]` runs those programs, and prints each unexpected outcome."""

import sys
import time
from collections import Counter
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

import jax  # noqa: E402

from sweep.cases import SHAPES, draw_case, draw_program  # noqa: E402
from sweep.evaluation import Outcome, evaluate_case  # noqa: E402

counts = Counter()
for number in map(int, sys.argv[1:] or range(143)):
    program = draw_program(number)
    start = time.perf_counter()
    for seed in range(24 if SHAPES[program.shape].rows < 1000 else 4):
        case = draw_case(program, [number, seed])
        result = evaluate_case(program, case)
        counts[result.outcome, result.must_converge] += 1
        allowed_failure = result.outcome == Outcome.FAILED and not result.must_converge
        if result.outcome != Outcome.CORRECT and not allowed_failure:
            settings = f"λ = {case.lam:.0e}, ℓ = {case.lengthscale:.0e}"
            print(f"  {result.outcome} {number} {seed}", *case.variant, settings, result.detail)
    print(number, *program, f"{time.perf_counter() - start:.0f} s", sep=", ", flush=True)
    jax.clear_caches()
for (outcome, must_converge), count in sorted(counts.items()):
    print(f"{outcome}: {count} {'that must converge' if must_converge else 'with a smaller λ'}")
sys.exit(counts[Outcome.INCORRECT, True] + counts[Outcome.INCORRECT, False] > 0)
