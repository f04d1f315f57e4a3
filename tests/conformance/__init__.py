"""PyTorch's own test databases, run on the backend. See docs/operators.md for the method."""
