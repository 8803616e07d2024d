"""Metrics over a whole data set. TorchRec's cover a window only, and its AUC is wrong on ties. Imports no torch."""
