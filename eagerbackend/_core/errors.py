"""The exceptions of this package."""


class DeviceError(RuntimeError):
    """A device is unknown or absent, or the operands of an op are on different devices."""

    __module__ = "eagerbackend"


class UnsupportedOpError(RuntimeError):
    """Under ``strict``, an op would have run on native torch."""

    __module__ = "eagerbackend"

    @classmethod
    def _for_op(cls, op: str, reason: str) -> "UnsupportedOpError":
        return cls(f"{op} has no kernel: {reason}. Turn `strict` off to run it on native torch.")


class ParityError(AssertionError):
    """Under ``verify``, a kernel disagreed with native torch."""

    __module__ = "eagerbackend"


class NoKernel(Exception):
    """A call has to run on native torch. The message is the reason that `stats` shows."""
