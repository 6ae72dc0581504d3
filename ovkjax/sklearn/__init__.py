"""scikit-learn estimators. They take arrays or DataFrames, and return NumPy arrays."""

from ._classifier import OVKClassifier
from ._classifier_cv import OVKClassifierCV
from ._ridge import OVKRidge
from ._ridge_cv import OVKRidgeCV

__all__ = ["OVKClassifier", "OVKClassifierCV", "OVKRidge", "OVKRidgeCV"]
