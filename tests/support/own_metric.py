"""A metric from outside the package: the share of labels that lie below their score."""

from jagline.trainer import SumMetric


class Coverage(SumMetric):
    def sums(self, rows):
        return [((rows.labels < rows.score) * rows.weights).sum(), rows.weights.sum()]
