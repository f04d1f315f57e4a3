"""Takes aten calls from torch, and records them, or has torch run them."""

from eagerbackend._frontend import routes  # noqa: F401 - it registers itself with `dispatch`
