"""`jagline export`: a run becomes a bundle, which is checked against the trained model."""
