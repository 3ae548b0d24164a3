"""Exact Gaussian ridge fits. The fit is timed, from NumPy arrays; prediction is not.

Iterative peers stop at about the loosest tolerance that gives the RMSE of a direct solve.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from bench import datasets, memory, tiles
from bench.datasets import Data
from bench.harness import Job, Trial
from bench.jobs.fits import (
    compute_gamma,
    compute_held_out_error,
    setup_estimator,
    setup_fit,
    setup_kernel_ridge,
)


def build_torch_trial(data: Data, lengthscale: float, solve: Callable[[Any, Any], Any]) -> Trial:
    """Time `solve(X, y)`, which maps tensors to weights."""

    def score(weights: Any) -> float:
        points = (X.double() for X in tiles.to_tensors(data, data.X_test, data.X))
        predictions = tiles.multiply_torch("gaussian", lengthscale, *points, weights.double())
        return compute_held_out_error(data, predictions)

    tiles.to_tensors(data, data.y)  # Initializes the device before timing.
    return Trial(lambda: solve(*tiles.to_tensors(data, data.X, data.y)), score)


def setup_torch_cholesky(data: Data, lengthscale: float, lam: float) -> Trial:
    """One triangle of K, built in blocks and factorized in place."""
    import torch

    def solve(X: Any, y: Any) -> Any:
        A, B = tiles.augment_points(X, X, tiles.compute_base2_scale("gaussian", lengthscale))
        K = X.new_empty(len(X), len(X))
        block_rows = 4096 if X.is_cuda else 256
        for i in range(0, len(X), block_rows):
            torch.mm(A[i : i + block_rows], B[i:].T, out=K[i : i + block_rows, i:]).exp2_()
        K.diagonal().fill_(1 + lam)
        L = torch.linalg.cholesky(K.T, out=K.T)  # Column-major order avoids a copy.
        forward_solution = torch.linalg.solve_triangular(L, y[:, None], upper=False)
        return torch.linalg.solve_triangular(L.T, forward_solution, upper=True)[:, 0]

    memory.require_host_memory(4 * len(data.X) ** 2)
    return build_torch_trial(data, lengthscale, solve)


def define_matrix_free_operator(kernel: Any, product: tiles.Product) -> Any:
    """A matrix-free operator class for K(X, X) that supports GPyTorch's pivoted Cholesky."""
    import torch
    from linear_operator import LinearOperator

    class MatrixFreeOperator(LinearOperator):  # type: ignore[misc]
        def __init__(self, X: Any) -> None:
            super().__init__(X)
            self.X = X

        def _matmul(self, v: Any) -> Any:
            return product(self.X, self.X, v)

        def _size(self) -> Any:
            return torch.Size([len(self.X)] * 2)

        def _transpose_nonbatch(self) -> Any:
            return self

        def _diagonal(self) -> Any:
            return self.X.new_ones(len(self.X))

        def _get_indices(self, rows: Any, columns: Any) -> Any:
            return kernel.forward(self.X[rows], self.X[columns], diag=True)

    return MatrixFreeOperator


def setup_gpytorch_cg(
    data: Data, lengthscale: float, lam: float, rank: int, tol: float, keops: bool = False
) -> Trial:
    """GPyTorch's solve for the posterior mean, with a pivoted Cholesky preconditioner of `rank`.

    K is stored, unless `keops` selects matrix-free KeOps products.
    """
    from gpytorch import settings
    from linear_operator import to_linear_operator

    kernel = tiles.build_gpytorch_kernel(data, "gaussian", lengthscale)
    if keops:
        product = partial(tiles.multiply_keops, "gaussian", lengthscale)
        operator_class = define_matrix_free_operator(kernel, product)
    else:
        memory.require_host_memory(4 * len(data.X) ** 2)

    def solve(X: Any, y: Any) -> Any:
        K = operator_class(X) if keops else to_linear_operator(kernel.forward(X, X))
        with (
            settings.max_cholesky_size(0),
            settings.min_preconditioning_size(0),
            settings.max_preconditioner_size(min(rank, len(X) // 4)),
            settings.cg_tolerance(tol),
            settings.max_cg_iterations(300 if keops else 2000),
        ):
            return K.add_jitter(lam).solve(y[:, None])[:, 0]

    return build_torch_trial(data, lengthscale, solve)


def setup_himalaya_cg(data: Data, lengthscale: float, lam: float, tol: float) -> Trial:
    """Its other solvers, eigenvalues and gradient descent, are slower at these sizes."""
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import KernelRidge

    memory.require_host_memory(4 * len(data.X) ** 2)
    set_backend("torch_cuda" if data.source.gpu else "numpy")
    model = KernelRidge(
        lam,
        kernel="rbf",
        kernel_params={"gamma": compute_gamma(lengthscale)},
        solver="conjugate_gradient",
        solver_params={"max_iter": 3000, "tol": tol},
    )
    return setup_estimator(data, model)


for name, rows, lengthscale, lam, gpytorch_rank, gpytorch_tol in [
    ("kin40k", 20_000, 1.7, 4e-3, 500, 3e-3),
    ("california_housing", 20_000, 1.5, 0.1, 200, 1e-2),
    ("protein", 40_000, 0.5, 0.1, 200, 1e-2),
]:
    job = Job(
        f"exact-{name}",
        f"Exact ridge fit, lengthscale {lengthscale:g}, λ = {lam:g}",
        "Held-out RMSE",
        partial(datasets.load_split, name=name, train=rows),
    )
    job.register_ours("rk.fit", lengthscale=lengthscale, lam=lam)(setup_fit)
    register_peer = partial(job.register_peer, lengthscale=lengthscale, lam=lam)
    register_peer("KernelRidge")(setup_kernel_ridge)
    register_peer("himalaya, conjugate gradients", tol=0.05)(setup_himalaya_cg)
    register_peer("GPyTorch, conjugate gradients", rank=gpytorch_rank, tol=gpytorch_tol)(
        setup_gpytorch_cg
    )
    register_peer("PyTorch Cholesky")(setup_torch_cholesky)
