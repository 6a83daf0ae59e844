"""Every error that a user or a caller is shown, with the statuses that it maps to."""

from collections.abc import Mapping, Sequence
from typing import Self

# A config's key, as the keys and indexes that lead to it, and what is wrong there.
Fault = tuple[tuple[int | str, ...], str]


class TrtserveError(Exception):
    """The work failed. The message is complete: it is shown without a traceback."""

    exit_status = 1
    http_status = 500
    outcome = "error"  # the label in trtserve_requests_total
    triton_code = "INTERNAL"  # Triton's, which a Python model sees
    is_verbatim = False  # a model's author wrote it for the caller, who may parse it
    retry_after_s = 1  # for a 503
    shedding_cause = ""  # of an overload, in words that quote nothing of the request
    is_refusal = False  # a core in another process has refused the request at once

    def __str__(self) -> str:
        """Returns the message, with escapes for the bytes of a file's name that aren't UTF-8."""
        text = super().__str__()
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()

    def within(self, subject: str) -> Self:
        """Returns the same error, led by what it is about: a model, a tensor."""
        error = type(self)(f"{subject}: {self}")
        error.retry_after_s = self.retry_after_s
        return error

    def of_model(self, name: str) -> Self:
        """Returns the error as that model's caller gets it."""
        return self.again() if self.is_verbatim else self.within(f"model '{name}'")

    def again(self) -> Self:
        """Returns a copy to raise, which keeps no traceback alive."""
        error = type(self)(str(self))
        error.is_verbatim, error.retry_after_s = self.is_verbatim, self.retry_after_s
        return error


class ConfigError(TrtserveError):
    """A flag, a config or a model file is wrong."""

    exit_status = 2
    faults: Sequence[Fault] = ()
    is_of_pretrained = False  # it was found in reading a hub repository, or a folder like one

    @classmethod
    def at(cls, *faults: Fault) -> Self:
        """Makes one of faults in a model's config. Whoever knows its files adds their lines."""
        error = cls("\n".join(f"{'.'.join(map(str, keys))}: {text}" for keys, text in faults))
        error.faults = faults
        return error


class UnsupportedModelError(ConfigError):
    """The model file may be sound, but this backend or the protocol can't serve it."""


class NeedsRangesError(ConfigError):
    """The model has dynamic axes that its config doesn't bound, and the backend needs that."""

    shape_tensors: Mapping[str, int] = {}  # those that lack ranges, with how many values each has


class InvalidRequestError(TrtserveError):
    """The request is wrong, or the model refused its values."""

    http_status = 400
    outcome = "invalid"
    triton_code = "INVALID_ARG"

    @classmethod
    def of_outputs(cls, max_bytes: int) -> Self:
        return cls(
            f"its response exceeds the maximum allowed, {max_bytes} bytes. Ask for less at once or "
            "in binary, or raise max_response_size"
        )


class OutsideProfilesError(InvalidRequestError):
    """The request is sound, but no profile takes its shapes."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()  # as the model would get them


class UnauthorizedError(InvalidRequestError):
    """The key is missing or wrong."""

    http_status = 401


class ForbiddenError(InvalidRequestError):
    http_status = 403


class NotFoundError(InvalidRequestError):
    http_status = 404
    triton_code = "NOT_FOUND"


class TooLargeError(InvalidRequestError):
    http_status = 413

    @classmethod
    def of_body(cls, size: str, max_bytes: int) -> Self:
        return cls(
            f"a body of {size} exceeds the maximum allowed, {max_bytes}. Send less at once, or "
            "raise --max-request-size"
        )


class UnsupportedRequestError(InvalidRequestError):
    """The request uses a protocol extension that the server lacks."""

    http_status = 501
    triton_code = "UNSUPPORTED"

    @classmethod
    def of(cls, extension: str) -> Self:
        return cls(f"{extension} isn't supported. /v2 lists the extensions that are")


class UnsupportedEncodingError(UnsupportedRequestError):
    pass


class UnavailableError(TrtserveError):
    """The request is sound, but the server can't take it."""

    http_status = 503
    outcome = "rejected"
    triton_code = "UNAVAILABLE"


class QueueFullError(UnavailableError):
    shedding_cause = "its queue is full"


class OverloadedError(UnavailableError):
    shedding_cause = "callers are leaving before their turn"


class ServerFullError(UnavailableError):
    shedding_cause = "a limit on host memory has been reached"


class QueueTimeoutError(UnavailableError):
    outcome = "timeout"
    shedding_cause = "they time out while they wait"


class TooSlowError(UnavailableError):
    """A child process has reached its time limit."""


class LoadCancelledError(UnavailableError):
    """A load was called off, as by an unload or a stop. That says nothing about the model."""


class OutOfMemoryError(UnavailableError):
    """The budget has no room."""

    needed_bytes = 0  # where the budget has refused


class HostFullError(OutOfMemoryError):
    """The host has no memory left for a child process, though the budget had room."""


class DeviceFullError(UnavailableError):
    """The device ran out of memory, though the budget had room. Making room may mend it."""


class DeviceError(TrtserveError):
    """The device or its library failed a call. That says nothing about the model or the input."""


class CallerLeftError(TrtserveError):
    """The caller has left or has cancelled, or a Python model says so."""

    http_status = 400
    outcome = "cancelled"
    triton_code = "CANCELLED"


class UnknownCauseError(TrtserveError):
    """A Python model has answered with this code of Triton's. Only such models use the next too."""

    http_status = 400
    triton_code = "UNKNOWN"


class AlreadyExistsError(InvalidRequestError):
    triton_code = "ALREADY_EXISTS"


class DeviceLostError(UnavailableError):
    """The device has failed in a way that only a new process recovers from."""

    outcome = "error"


BY_CODE = {
    each.triton_code: each
    for each in (
        TrtserveError,
        InvalidRequestError,
        NotFoundError,
        UnsupportedRequestError,
        UnavailableError,
        CallerLeftError,
        UnknownCauseError,
        AlreadyExistsError,
    )
}
