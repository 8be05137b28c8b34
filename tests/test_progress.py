"""The estimate of the remaining time, on a simulated clock."""

import sys
from types import SimpleNamespace

import pytest

from embedstore import progress


@pytest.fixture
def clock(monkeypatch):
    """An object whose `seconds` is the time that `progress` reads."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def advance_steadily(tracker, clock, step_count, seconds_per_step):
    for _ in range(step_count):
        clock.seconds += seconds_per_step
        tracker(1)


def test_estimate_follows_a_slowdown(clock):
    tracker = progress.ProgressTracker("", 1000, progress.PERCENT, writes_log=False)
    advance_steadily(tracker, clock, 800, 0.02)
    assert tracker.format_status() == "80%, 4.0 s left"
    advance_steadily(tracker, clock, 40, 1)
    assert tracker.estimate_remaining_seconds() == pytest.approx(160)


def test_estimate_rises_while_nothing_advances(clock):
    tracker = progress.ProgressTracker("", 20, "files", writes_log=False)
    assert tracker.format_status() == "0 of 20 files"
    advance_steadily(tracker, clock, 10, 1)
    clock.seconds += 90
    assert tracker.estimate_remaining_seconds() == pytest.approx(100)


def test_terminal_shows_a_bar_with_the_title_as_plain_text(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.track_progress("[bold]Reading", 4, "files") as advance:
        advance(3)
    output = capsys.readouterr().err
    assert "[bold]Reading" in output
    assert "3 of 4 files" in output
