"""Benchmarks of rkhs_jax beside its peers. Run `python -m bench --help`."""
