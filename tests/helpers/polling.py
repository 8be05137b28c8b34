"""Waiting for another thread or process."""

import time


def wait_until(condition, timeout=40):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was still false after {timeout} s"
        time.sleep(0.005)
    return result
