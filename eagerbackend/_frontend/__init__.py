"""Takes aten calls, and records them or runs them natively."""
