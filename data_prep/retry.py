"""Retry a transfer with exponential backoff, for as long as it makes progress."""

import logging
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 16)


def retry_transfer[T](
    transfer: Callable[[], T],
    description: str,
    is_transient: Callable[[Exception], bool],
    get_progress: Callable[[], int] = lambda: 0,
) -> T:
    """Call `transfer` until it succeeds, and return its result.

    Args:
        transfer: Makes one attempt.
        description: Names the transfer in the warning about each retry.
        is_transient: Returns whether an error is worth a retry. Any other error is raised.
        get_progress: Returns the number of bytes that are complete. A new maximum restarts
            `RETRY_DELAYS_SECONDS`. Once these are exhausted, the last error is raised.
    """
    max_progress = get_progress()
    delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return transfer()
        except Exception as error:
            if (progress := get_progress()) > max_progress:
                max_progress, delays = progress, iter(RETRY_DELAYS_SECONDS)
            if not is_transient(error) or (delay := next(delays, None)) is None:
                raise
            logger.warning(f"{description} failed ({type(error).__name__}). Retrying in {delay} s.")
            time.sleep(delay)
