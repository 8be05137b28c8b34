"""Exceptions whose messages are written for users, and the checks that many commands share."""

import errno
import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from embedstore.option_names import format_option

_MAX_SEED = 2**32 - 1
_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PERMISSION_CODES = (errno.EACCES, errno.EPERM, errno.EROFS)


class EmbedstoreError(Exception):
    """The base class. The message states the problem, its location and what to do."""


class UsageError(EmbedstoreError, ValueError):
    """An option or argument is invalid."""


class NotFoundError(UsageError):
    """The store has no such segment, speaker or run."""


class SourceError(EmbedstoreError):
    """A corpus or table is unreadable or ambiguous."""


class AudioError(EmbedstoreError):
    """One recording or segment is unusable. The message is the reason, without the path."""


class TooLongError(AudioError):
    """The audio exceeds a duration limit."""


class ModelError(EmbedstoreError):
    """A checkpoint cannot be downloaded, loaded or run."""


class StoreError(EmbedstoreError):
    """A store is missing or corrupt, or its disk is full."""


class DiskError(StoreError, OSError):
    """A write failed, for example because the disk is full."""


class CoverageError(StoreError):
    """The requested array is missing for some segments."""


def validate_seed(seed: int) -> None:
    """Raise UsageError unless `seed` is an unsigned 32-bit integer."""
    if not 0 <= seed <= _MAX_SEED:
        raise UsageError(
            f"{format_option('seed')} must be an integer from 0 to {_MAX_SEED}, not {seed}."
        )


def validate_text(text: str, description: str) -> None:
    """Raise UsageError, naming `description`, if `text` contains a NUL or a surrogate."""
    if re.search("[\0\ud800-\udfff]", text):
        raise UsageError(
            f"{description} contains a NUL character or bytes that are not text: {text!a}."
        )


@contextmanager
def add_path_to_disk_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Give `path` to the full-disk and I/O errors in the context, since `write` reports none."""
    try:
        yield
    except EmbedstoreError:
        raise
    except Exception as error:
        if getattr(error, "filename", None):
            raise
        for code in (*_DISK_FULL_CODES, errno.EIO):
            # HDF5 and safetensors raise their own types, with the system's text in the message.
            if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code), os.fspath(path)) from error
        raise


def translate_os_errors[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public `function` so that a denied access or a full disk raises StoreError."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            return function(*arguments, **options)
        except OSError as error:
            if error.errno in _PERMISSION_CODES:
                raise StoreError(_describe_permission_error(error)) from error
            if error.errno in _DISK_FULL_CODES:
                raise DiskError(
                    f"{describe_write_error(error)} Then repeat the command."
                ) from error
            raise

    return wrapper


def describe_write_error(error: OSError) -> str:
    """Return sentences that name the path and the cause, and for a full disk the remedy."""
    message = f"Cannot write to {_get_error_path(error)}: {error.strerror or error}."
    return f"{message} Free some space there." if error.errno in _DISK_FULL_CODES else message


def _get_error_path(error: OSError) -> str:
    """Return the path of `error`, or for a temporary file its directory."""
    return str(error.filename or "a required file").partition("/.tmp-")[0]


def _describe_permission_error(error: OSError) -> str:
    path = _get_error_path(error)
    if error.errno == errno.EROFS:
        problem = f"{path} is on a read-only disk. Work on a copy of it"
    else:
        problem = (
            f"You do not have permission to read or change {path}. Ask its owner to grant your "
            "group access (chmod -R g+rwX), or to run this command"
        )
    return f"{problem}. A read-only store still supports info, export, similar, sweep and train."
