"""From a kernel description to MLIR. Runs in the compiler process, without torch."""
