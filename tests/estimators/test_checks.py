"""The estimators pass scikit-learn's own checks."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from trainer.estimators import Classifier, Regressor

# The checks fit a few hundred times, on sets that one default batch would hold.
QUICK = {"trainer.max_epochs": 2, "data.batch_size": 16, "device_ids": []}
NOT_COPIES = (
    "Copies of a row fall into other batches and on both sides of the validation split. "
    "test_a_weight_counts_as_copies compares them where neither can happen."
)
FAILURES = {f"check_sample_weight_equivalence_on_{x}_data": NOT_COPIES for x in ("dense", "sparse")}


@pytest.mark.wide
@parametrize_with_checks(
    [Classifier(options=QUICK), Regressor(options=QUICK)],
    expected_failed_checks=lambda _: FAILURES,
)
def test_check(estimator, check):
    check(estimator)
