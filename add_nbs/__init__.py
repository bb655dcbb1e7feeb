"""Bayesian neural networks that choose their own size.

This is the one module that is written by hand. It loads each public name on first use, so that importing
the package does not import torch.
"""

__version__ = "0.1.0"

from importlib import import_module
from typing import Any

_HOMES = {
    "HyperPrior": "priors.hyperpriors",
    "InverseGamma": "priors.hyperpriors",
    "HalfCauchy": "priors.hyperpriors",
    "LogUniform": "priors.hyperpriors",
    "BayesResNet": "networks.resnet",
    "HorseshoeNet": "networks.horseshoe",
    "BNNRegressor": "estimator.estimators",
    "BNNClassifier": "estimator.estimators",
    "PredictiveDistribution": "estimator.predict.distribution",
    "DataError": "errors",
    "DataWarning": "tables.columns",
    "load": "estimator.estimators",
    "load_uci": "data.uci",
    "standard_splits": "data.splits",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module(".nn", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
