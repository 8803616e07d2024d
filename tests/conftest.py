import os

# Tests run side by side, and results must not depend on the machine's thread count.
os.environ.setdefault("OMP_NUM_THREADS", "1")
