"""The command's training, behind scikit-learn's interface."""

from trainer.errors import require_extra

require_extra("tables", "trainer.estimators", "scikit-learn")

from trainer.estimators.supervised import Classifier, Regressor  # noqa: E402

__all__ = ["Classifier", "Regressor"]
