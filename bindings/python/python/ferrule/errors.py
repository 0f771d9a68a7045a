"""What ferrule raises. Running out of host memory is Python's own `MemoryError`."""


class FerruleError(Exception):
    """The base of ferrule's exceptions."""


class ModelError(FerruleError):
    """A model is missing or broken."""


class InputError(FerruleError, ValueError):
    """An argument is wrong, or the feeds do not fit the model."""


class UnsupportedError(FerruleError, NotImplementedError):
    """The request is sound, but ferrule or the device lacks something that it needs."""


class DeviceError(FerruleError, RuntimeError):
    """A device is absent, or has failed."""


class FallbackWarning(UserWarning):
    """Work goes to another device than the one that was asked for."""
