"""Fetch a model's files from the Hugging Face hub or its local cache.

Error messages are clauses, which `checkpoint` prefixes with the model's name.
"""

import errno
from pathlib import Path

from embedstore.errors import ModelError
from embedstore.option_names import format_option

# Some users set a huge timeout to disable it, and the hub's client overflows above 24 days.
_MAX_TIMEOUT_SECONDS = 86_400


class HubUnavailableError(ModelError):
    """A download failed although the model name may be valid, so advice on names would mislead."""


def find_cached_file(repository: str, revision: str | None, filename: str) -> Path | None:
    """Return the path of `filename` in the local cache, or None, without using the network."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(repository, filename, revision=revision)
    except ValueError as error:
        raise ModelError("it is neither a directory nor a hub name") from error
    return Path(path) if isinstance(path, str) else None


def download_file(repository: str, revision: str | None, filename: str) -> Path | None:
    """Download `filename` and return its path, or None if `repository` has no such file."""
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's client does not wrap its HTTP library's errors
        raise _translate_download_error(error, repository) from error


def _translate_download_error(error: Exception, repository: str) -> ModelError:
    from huggingface_hub import constants, errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status_code = getattr(getattr(cause, "response", None), "status_code", None)
    offline_hint = (
        f"download it on another machine and pass its directory as {format_option('model')}"
    )
    if isinstance(cause, errors.GatedRepoError):
        return HubUnavailableError(
            f"{repository} is gated. Accept its terms on its Hugging Face page, then run `hf auth "
            "login` or set HF_TOKEN"
        )
    if isinstance(cause, errors.RepositoryNotFoundError | ValueError) or status_code == 404:
        return ModelError(f"it is not a directory, and the hub has no public model {repository}")
    if constants.HF_HUB_OFFLINE:
        return HubUnavailableError(
            f"it is not in the local cache, and HF_HUB_OFFLINE is set. Unset it, or {offline_hint}"
        )
    if status_code == 429:
        return HubUnavailableError(
            "the hub is limiting the rate of requests. Wait a few minutes and try again, or set "
            "HF_TOKEN, which raises the limit"
        )
    if status_code in (401, 403):  # a hub may also respond to a misspelled name in this way
        return ModelError(
            f"the hub denied access to {repository} (HTTP {status_code}). Check the name and "
            f"HF_TOKEN, or {offline_hint}"
        )
    if status_code:
        return HubUnavailableError(f"the hub returned HTTP {status_code}. Try again later")
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return HubUnavailableError(
            f"the cache is not writable ({cause.strerror}). Set HF_HOME to another directory"
        )
    return HubUnavailableError(
        f"this machine cannot reach the hub. Check the network and any proxy, or {offline_hint}"
    )
