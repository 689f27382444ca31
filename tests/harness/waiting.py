"""Waiting for another process."""

import time

LIMIT_SECONDS = 240


def wait_until(condition, what, seconds=LIMIT_SECONDS):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return found
