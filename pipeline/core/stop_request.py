"""The request to save a checkpoint and stop, which SIGUSR2 makes. Ray Tune takes SIGUSR1.

It is polled, because an exception from a signal handler could interrupt an optimizer step.
"""

_is_requested = False


class StopRequested(KeyboardInterrupt):
    """The trainings have saved their checkpoints, and the command ends as after Ctrl-C."""


def request_stop() -> None:
    """Make this process's training stop before its next step. Safe in a signal handler."""
    global _is_requested
    _is_requested = True


def is_stop_requested() -> bool:
    """Return whether `request_stop` has been called in this process."""
    return _is_requested
