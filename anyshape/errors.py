"""The errors that anyshape raises on purpose."""


class Error(Exception):
    """The base of every error that anyshape raises on purpose."""


class ModelError(Error):
    """A model is corrupt, contradicts itself or needs something that anyshape lacks."""


class InputError(Error):
    """The inputs or options of a call do not suit the model."""


class TargetError(Error):
    """A compiler, a driver or a device is missing or has failed."""


class BrokenGuard(InputError):
    """A run's sizes break a guard of the program. `reason` is the guard's own."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason
