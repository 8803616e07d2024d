"""The metrics by scikit-learn, and by naive loops where it has none."""

import itertools

import numpy as np
from sklearn import metrics as sk


def expected_metrics(kind, labels, scores, groups, weights, k=10):
    """`scores` is [rows, width], and `groups` has None for a row without one."""
    weighted = {"sample_weight": weights}
    score = scores[:, 0]
    if kind == "multiclass":
        return {
            "logloss": sk.log_loss(labels, scores, labels=range(scores.shape[1]), **weighted),
            "accuracy": sk.accuracy_score(labels, scores.argmax(1), **weighted),
        }
    members = [np.array([group == key for group in groups]) for key in set(groups) - {None}]
    relevant = [rows for rows in members if labels[rows].any()]

    def by_group(figure):
        values = [figure(labels[rows], score[rows]) for rows in relevant]
        return np.average(values, weights=[weights[rows].mean() for rows in relevant])

    found = {
        "calibration": score @ weights / (labels @ weights),
        f"ndcg@{k}": by_group(lambda gains, own: sk.ndcg_score([gains], [own], k=k) if len(gains) > 1 else 1),
    }
    if kind == "regression":
        return found | {
            "rmse": sk.root_mean_squared_error(labels, score, **weighted),
            "mae": sk.mean_absolute_error(labels, score, **weighted),
        }
    mixed = [rows for rows in relevant if not labels[rows].all()]
    rate = np.average(labels, weights=weights)
    aucs = [sk.roc_auc_score(labels[rows], score[rows], sample_weight=weights[rows]) for rows in mixed]
    logloss = sk.log_loss(labels, score, **weighted)
    return found | {
        "auc": sk.roc_auc_score(labels, score, **weighted),
        "pr_auc": sk.average_precision_score(labels, score, **weighted),
        "accuracy": sk.accuracy_score(labels, score > 0.5, **weighted),
        "logloss": logloss,
        "normalized_entropy": logloss / sk.log_loss(labels, np.full(len(labels), rate), **weighted),
        "positive_rate": rate,
        "gauc": np.average(aucs, weights=[weights[rows].sum() for rows in mixed]),
        f"recall@{k}": by_group(lambda *own: np.mean([sum(order[:k]) / sum(order) for order in _orders(*own)])),
        f"mrr@{k}": by_group(lambda *own: np.mean([(o.index(1) < k) / (o.index(1) + 1) for o in _orders(*own)])),
    }


def _orders(labels, scores):
    """The labels by falling score, once for each way to break the ties."""
    ties = [set(itertools.permutations(labels[scores == score])) for score in sorted(set(scores), reverse=True)]
    return [[label for tie in order for label in tie] for order in itertools.product(*ties)]
