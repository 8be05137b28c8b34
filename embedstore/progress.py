"""Progress on standard error: a bar in a terminal or notebook, and periodic log lines otherwise."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from embedstore.message_log import format_duration, logger

PERCENT = "%"  # the unit of amounts that mean nothing to the user, such as estimated costs
_LOG_INTERVAL_SECONDS = 30
_RATE_WINDOW_SECONDS = 30


class ProgressTracker:
    """Call it with each finished amount. `total` may be revised while the work runs."""

    def __init__(self, title: str, total: float, unit: str | None, writes_log: bool) -> None:
        self.total = total
        self.completed = 0.0
        self._title = title
        self._unit = unit
        self._writes_log = writes_log
        self._start_time = self._last_log_time = time.monotonic()
        # (time, completed) after each advance, starting with the last one before the rate's window.
        self._samples = deque([(self._start_time, 0.0)])

    def __call__(self, amount: float) -> None:
        now = time.monotonic()
        self.completed += amount
        self._samples.append((now, self.completed))
        # A long task or a batch of results needs a longer window, so keep a quarter of the run.
        window_start = now - max(_RATE_WINDOW_SECONDS, (now - self._start_time) / 4)
        while self._samples[1][0] < window_start:
            self._samples.popleft()
        if self._writes_log and now - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            logger.info("%s: %s", self._title, self.format_status())

    def estimate_remaining_seconds(self) -> float | None:
        """Extrapolate the recent rate, so that the estimate follows the machine's load."""
        sample_time, sample_completed = self._samples[0]
        if self.completed <= sample_completed:
            return None
        seconds_per_unit = (time.monotonic() - sample_time) / (self.completed - sample_completed)
        return max(self.total - self.completed, 0) * seconds_per_unit

    def format_status(self) -> str:
        completed = self.completed
        if self._unit == PERCENT:
            status = f"{completed / max(self.total, completed, 1e-9):.0%}"
        elif self._unit:
            status = f"{completed:,.0f} of {self.total:,.0f} {self._unit}"
        else:
            rate = completed / max(time.monotonic() - self._start_time, 1e-9)
            status = (
                f"{format_duration(completed)} of {format_duration(self.total)} of audio, "
                f"{rate:,.1f}x real time"
            )
        if (remaining_seconds := self.estimate_remaining_seconds()) is not None:
            status += f", {format_duration(remaining_seconds)} left"
        return status


@contextmanager
def track_progress(title: str, total: float, unit: str | None = None) -> Iterator[ProgressTracker]:
    """Yield a tracker of the progress towards `total`.

    Amounts are counts of `unit`, or seconds of audio if `unit` is None.
    """
    is_interactive = bool(total) and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    tracker = ProgressTracker(title, total, unit, writes_log=not is_interactive)
    if not is_interactive:
        yield tracker
        return

    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def render_bar() -> Table:
        """Called by a timer, so the estimate also rises while nothing advances."""
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(tracker.total, tracker.completed, width=20)
        row.add_row(Text(title), bar, Text(tracker.format_status()))
        return row

    with Live(console=Console(stderr=True), transient=True, get_renderable=render_bar):
        yield tracker
