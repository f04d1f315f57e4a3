"""Where aten calls enter: the tensor subclass, the mode, and the route of each op."""
