import os

# Or a test could pass on native torch while its kernels compile.
os.environ["EAGERBACKEND_COMPILE"] = "wait"
