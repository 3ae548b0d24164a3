"""Classification with a Gaussian kernel. The fit and the prediction are timed together."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from bench import datasets
from bench.datasets import Data
from bench.harness import Job, Trial
from bench.jobs.fits import (
    build_nystroem_pipeline,
    compute_gamma,
    compute_held_out_error,
    import_linear_model,
    setup_fit,
)


def setup_probability_fit(data: Data, **options: Any) -> Trial:
    import jax

    is_binary = data.y.max() == 1
    call = setup_fit(
        data, loss="Logistic" if is_binary else "Softmax", intercept=True, **options
    ).call
    link = jax.jit((lambda logits: logits) if is_binary else jax.nn.softmax)
    return Trial(lambda: link(call().predict(data.X_test)), partial(compute_held_out_error, data))


def setup_one_hot_ridge(data: Data, **options: Any) -> Trial:
    """Exact least squares on class indicators, which gives no probabilities."""
    indicators = np.eye(data.y.max() + 1, dtype=np.float32)[data.y]
    call = setup_fit(replace(data, y=indicators), intercept=True, **options).call
    return Trial(lambda: call().predict(data.X_test), partial(compute_held_out_error, data))


def setup_classifier(data: Data, model: Any, method: str) -> Trial:
    def fit_and_predict() -> Any:
        return getattr(model.fit(data.X, data.y), method)(data.X_test)

    return Trial(fit_and_predict, partial(compute_held_out_error, data))


def setup_svc(
    data: Data, lengthscale: float, C: float, intelex: bool, calibrate: bool = False
) -> Trial:
    """scikit-learn's deprecated `probability=True` is faster than calibration, its successor."""
    SVC = import_module("sklearnex.svm" if intelex else "sklearn.svm").SVC
    model = SVC(C=C, gamma=compute_gamma(lengthscale), cache_size=2000)
    if not calibrate:
        return setup_classifier(data, model, "predict")
    if not intelex and hasattr(model, "probability"):
        return setup_classifier(
            data, model.set_params(probability=True, random_state=0), "predict_proba"
        )
    from sklearn.calibration import CalibratedClassifierCV

    model = CalibratedClassifierCV(model, method="temperature", ensemble=False, n_jobs=-1)
    return setup_classifier(data, model, "predict_proba")


def setup_nystroem_logistic(
    data: Data, lengthscale: float, lam: float, center_count: int, intelex: bool
) -> Trial:
    model = import_linear_model("LogisticRegression", intelex)(C=1 / (2 * lam), max_iter=10_000)
    return setup_classifier(
        data, build_nystroem_pipeline(lengthscale, center_count, model), "predict_proba"
    )


# `rows` is a fraction or a count of training rows, and C is SVC's.
for name, rows, lengthscale, lam, C, our_center_counts, peer_center_counts in [
    ("magic", 0.9, 2.5, 0.01, 50, (500, 1000), (500, 1000, 2000)),
    ("spam", 0.9, 8.0, 0.01, 30, (500, 1000), (250, 500, 1000)),
    ("letter", 16_000, 2.0, 0.003, 10, (1000,), (1000, 2000)),
]:
    job = Job(
        f"classify-{name}",
        f"Fit with an intercept and predict, lengthscale {lengthscale:g}, λ = {lam:g}, C = {C}",
        "Held-out error rate",
        partial(datasets.load_split, name=name, train=rows),
        compare_at_equal_error=True,
    )
    for center_count in our_center_counts:
        settings = {"lengthscale": lengthscale, "lam": lam, "centers": center_count}
        job.register_ours(f"rk.fit, {center_count} centers", **settings)(setup_probability_fit)
    if name == "letter":
        job.register_ours("rk.fit, exact ridge, lengthscale 1.5", lengthscale=1.5, lam=0.03)(
            setup_one_hot_ridge
        )
    label_group, probability_group = (
        ("plain SVC", "peer with probabilities") if name == "letter" else (None, None)
    )
    for prefix, intelex in {"": False, "intelex ": True}.items():
        register_peer = partial(job.register_peer, lengthscale=lengthscale, intelex=intelex)
        register_peer(f"{prefix}SVC", C=C, group=label_group)(setup_svc)
        if probability_group:
            register_peer(
                f"{prefix}SVC with probabilities", C=C, calibrate=True, group=probability_group
            )(setup_svc)
        for center_count in peer_center_counts:
            label = f"Nystroem({center_count}) + {prefix}LogisticRegression"
            register_peer(label, lam=lam, center_count=center_count, group=probability_group)(
                setup_nystroem_logistic
            )
