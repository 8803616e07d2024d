"""`jagline doctor --gpu`: small real jobs on this machine's devices, each held against plain PyTorch."""
