"""The exceptions, one for each kind of root cause. A message has the cause and what to do next."""


class Error(RuntimeError):
    """Any failure of this package."""


class SetupError(Error):
    """Something is not installed or did not start, or a setting is wrong."""


class InvalidInputError(Error, ValueError):
    """The call does not suit its arguments. Repeating it won't help."""


class UnsupportedError(Error):
    """This Ray, chip or CANN can't do what was asked."""


class TimedOutError(Error, TimeoutError):
    """A deadline passed."""


class UnavailableError(Error):
    """A datasystem worker is dead, frozen or out of reach."""


class StoreFullError(Error):
    """The store has no room."""


class ExpiredError(Error):
    """The tensors were released, or lost with their worker or their sender."""


class OutOfMemoryError(Error):
    """The host or an NPU has too little memory."""


class GroupFailedError(Error):
    """A communicator did not form, has failed or was aborted. Make it again on every rank."""


class DeviceError(Error):
    """An NPU or its runtime failed."""
