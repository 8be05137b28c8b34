"""`review`: serve the page that checks and corrects the result of `segment`."""

import secrets
import socket
import sys

from embedstore import defaults
from embedstore.corpora import turn_provenance
from embedstore.errors import SourceError, UsageError
from embedstore.extraction import review_listing
from embedstore.option_names import format_command, format_option
from embedstore.parallel import suppress_stop_signals
from embedstore.paths import PathLike, resolve_local_path
from embedstore.service.results import ReviewResult

_LOOPBACK_HOST = "127.0.0.1"


def review(turns: PathLike, *, port: int = defaults.REVIEW_PORT) -> ReviewResult:
    """Serve a page that plays each speaker, swaps roles and excludes recordings, until Ctrl-C.

    Each click changes the RTTM file at once. The server listens on the loopback interface only,
    and needs a random token, which is in the URL that is printed to standard error. Requires the
    `serve` extra.

    Parameters
    ----------
    turns : str or PathLike
        The directory that `segment` wrote.
    port : int
        The TCP port, or 0 for any free one.

    Returns
    -------
    ReviewResult
        The recordings that are swapped or excluded when the server stops.

    Raises
    ------
    SourceError
        If `turns` contains no result of `segment`.
    UsageError
        If `port` cannot be used, or the `serve` extra is not installed.
    """
    try:
        from embedstore.service.review_app import create_review_server
    except ModuleNotFoundError as error:
        raise UsageError(
            f"The review page needs {error.name}. In the checkout, run: pip install '.[serve]'"
        ) from error
    directory = resolve_local_path(turns)
    paths = turn_provenance.list_diarized_turn_paths(directory)
    if not any(map(turn_provenance.read_diarization_baseline, paths)):
        raise SourceError(
            f"{directory} contains nothing to review. Run {format_command('segment')} with it as "
            "the output directory, also if an earlier version wrote it. Edited files are kept."
        )
    token = secrets.token_hex()
    with _open_loopback_socket(port) as listener, suppress_stop_signals():
        port = listener.getsockname()[1]
        # Not logged, because a program's log is often a shared file.
        print(
            f"Open http://{_LOOPBACK_HOST}:{port}/?token={token} and press Ctrl-C when you have "
            f"finished.\nFrom another machine, first run: ssh -N -L {port}:{_LOOPBACK_HOST}:{port} "
            f"{socket.gethostname()}",
            file=sys.stderr,
            flush=True,
        )
        create_review_server(directory, token).run([listener])
    listing = review_listing.read_review_listing(directory)
    review_listing.write_review_snapshot(directory, listing)
    entries = listing["recordings"]
    return {
        "turns": str(directory),
        "swapped": [entry["name"] for entry in entries if entry["edit_status"] == "swapped"],
        "excluded": [entry["name"] for entry in entries if entry["is_excluded"]],
    }


def _open_loopback_socket(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK_HOST, port))
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on {format_option('port', port)}: {error}.") from error
