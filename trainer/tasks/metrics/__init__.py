"""Metrics over a whole data set. Importing them imports no torch.

TorchRec's own metrics cover only a window of batches, and its AUC is wrong on ties.
"""
