"""PyTorch's own operator database, run on the backend. See docs/operators.md for the method."""
