"""`jagline tune`, which searches over a config's settings with Optuna."""
