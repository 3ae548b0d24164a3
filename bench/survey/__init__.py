"""Every public function, eagerly and under `jit` and `grad`, beside a peer or its operation count.

The jobs in `bench/jobs` measure a few tasks precisely. This scans many for slow cases.
"""
