"""What ferrule raises. Running out of memory, on the host or on a device, is Python's own `MemoryError`."""


class FerruleError(Exception):
    """The base of ferrule's exceptions."""


class ModelError(FerruleError):
    """A model is missing or broken."""


class InputError(FerruleError, ValueError):
    """An argument is wrong, or the feeds do not fit the model."""


class UnsupportedError(FerruleError, NotImplementedError):
    """The request is valid, but ferrule or the device does not support it."""


class DeviceError(FerruleError, RuntimeError):
    """A device is absent, or has failed."""


class DeviceLostError(DeviceError):
    """A device is gone, with its sessions and values. A new session opens it again."""


class BudgetError(FerruleError, MemoryError):
    """The work needs more memory than the session's `memory_budget` has left."""


class DeadlineError(FerruleError, TimeoutError):
    """The `timeout` of the session or of the run has passed."""


class CancelledError(FerruleError):
    """The run's `RunOptions.terminate` was set."""


class FallbackWarning(UserWarning):
    """Some nodes run on a device other than the requested one."""
