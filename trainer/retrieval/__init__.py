"""From a raw log to recommendations: the commands beside training."""
