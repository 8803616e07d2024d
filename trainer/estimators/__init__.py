"""The scikit-learn estimators."""

from jagline.configs.common.extras import require_extra

require_extra("sklearn", "A jagline estimator", "sklearn")
