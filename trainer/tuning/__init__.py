"""`jagline tune`."""
