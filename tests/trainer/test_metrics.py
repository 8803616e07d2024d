import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from jagline.trainer.tasks.metrics import binned_auc, exact_metrics, probabilities


@pytest.mark.parametrize("seed", range(8))
def test_metrics_equal_scikit_learn_ties_and_null_labels_included(seed):
    rng = np.random.default_rng(seed)
    labels, groups = rng.integers(0, 2, 400).astype(np.float32), rng.integers(0, 60, 400)
    logits = (rng.normal(size=400) + labels).round(seed % 3).astype(np.float32)
    labels[rng.random(400) < 0.1] = np.nan
    found = exact_metrics(labels, logits, groups)
    known = ~np.isnan(labels)
    labels, scores, groups = labels[known], probabilities(logits[known]), groups[known]
    mixed = [groups == group for group in np.unique(groups) if len(set(labels[groups == group])) == 2]
    assert found == pytest.approx(
        {
            "rows": known.sum(),
            "auc": roc_auc_score(labels, scores),
            "logloss": log_loss(labels, scores),
            "normalized_entropy": log_loss(labels, scores) / log_loss(labels, np.full(len(labels), labels.mean())),
            "calibration": scores.sum() / labels.sum(),
            "positive_rate": labels.mean(),
            "gauc": np.average([roc_auc_score(labels[m], scores[m]) for m in mixed], weights=[m.sum() for m in mixed]),
        }
    )
    auc, bound = binned_auc(*(np.histogram(scores[labels == label], 10, (0, 1))[0].astype(float) for label in (0, 1)))
    assert abs(auc - found["auc"]) <= bound < 0.15


def test_what_the_rows_cannot_define_is_none():
    assert exact_metrics(np.array([1.0, 0, 1, 0]), np.zeros(4))["auc"] == 0.5
    one_class = exact_metrics(np.ones(3), np.zeros(3), np.zeros(3))
    assert (one_class["auc"], one_class["gauc"], one_class["logloss"]) == (None, None, pytest.approx(np.log(2)))
    assert set(exact_metrics(np.zeros(0), np.zeros(0), np.zeros(0)).values()) == {0, None}
