"""What gradwire raises. Each message names the cause and, where there is one, the remedy."""


class Error(RuntimeError):
    """The base of all of gradwire's errors."""


class InvalidArgumentError(Error, ValueError):
    """An option or an argument is wrong."""


class MismatchError(Error, ValueError):
    """This worker's model, settings, rank or list of shards does not fit the job."""


class NotFiniteError(Error, FloatingPointError):
    """A gradient holds NaN or infinity, or training has diverged."""


class UnavailableError(Error, ConnectionError):
    """A shard or another worker did not answer in time."""


class LimitError(Error):
    """A stated limit would be exceeded."""


class DeniedError(Error):
    """The token does not open the shard or the job."""


class FencedError(Error):
    """Another process or run has taken this worker's place."""
