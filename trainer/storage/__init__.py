"""Object stores for runs, bundles and outputs: their clients, retries and leases.

This package does not import torch.
"""
