"""Seeded ill-conditioned fits, checked against a reference solver. Run `python tests/sweep`."""
