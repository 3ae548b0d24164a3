"""The jobs, by topic. Importing a module registers its jobs.

A job is a `Job(...)` and one module-level setup function for each implementation, registered with
`@job.register_ours(label)` or `@job.register_peer(label)`. The function imports its libraries,
takes the data, and returns a `Trial`: the call to time, and the function that scores its output.
"""

from bench.jobs import (
    centers,
    classification,
    estimators,
    exact,
    gpu,
    gradients,
    kernels,
    nonsmooth,
    products,
    scaling,
    splines,
    statistics,
    training,
    tuning,
)

__all__ = [
    "centers",
    "classification",
    "estimators",
    "exact",
    "gpu",
    "gradients",
    "kernels",
    "nonsmooth",
    "products",
    "scaling",
    "splines",
    "statistics",
    "training",
    "tuning",
]
