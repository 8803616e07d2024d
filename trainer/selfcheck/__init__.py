"""`jagline doctor --gpu`, which runs small real jobs on this machine's devices and compares them with plain PyTorch."""
