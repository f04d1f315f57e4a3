import os

# Or a steady state could be timed on native torch while its kernels compile.
os.environ.setdefault("EAGERBACKEND_COMPILE", "wait")
