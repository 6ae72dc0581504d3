"""scikit-learn's own checks of an estimator."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from ovkjax.sklearn import OVKClassifier, OVKClassifierCV, OVKRidge, OVKRidgeCV


@pytest.mark.slow
@parametrize_with_checks([OVKRidge(), OVKRidgeCV(), OVKClassifier(), OVKClassifierCV()])
def test_estimator(estimator, check):
    check(estimator)
