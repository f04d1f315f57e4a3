import os

# Under another policy, a test could pass on native torch while its kernels compile.
os.environ.pop("EAGERBACKEND_COMPILE", None)
