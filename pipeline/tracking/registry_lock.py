"""A lock on one registered model, which holds between all machines that share the MLflow store.

MLflow has no compare-and-swap. So each contender sets a tag of its own on the model, and then reads
all tags. Of two contenders at least one sees the other's tag, and withdraws its own.
"""

import random
import time
import uuid
from typing import Self

from mlflow import MlflowClient

LOCK_TAG_PREFIX = "registration.lock."
STALE_LOCK_TIMEOUT_SECONDS = 30.0
_MAX_BACKOFF_SECONDS = 0.5


class RegistryLock:
    """A context manager that excludes other registrations under the model `name`.

    A tag that stays for `STALE_LOCK_TIMEOUT_SECONDS` is removed, since its owner has probably been
    killed. The owner must therefore check `is_held` before it writes.
    """

    def __init__(self, client: MlflowClient, name: str) -> None:
        self._client, self._name = client, name
        self._tag = ""

    def __enter__(self) -> Self:
        # Measured locally, because the machines' clocks can differ.
        first_seen_times: dict[str, float] = {}
        while True:
            tags = self._list_lock_tags()
            if not tags and self._try_acquire():
                return self
            now = time.monotonic()
            for tag in tags:
                if now - first_seen_times.setdefault(tag, now) > STALE_LOCK_TIMEOUT_SECONDS:
                    self._client.delete_registered_model_tag(self._name, tag)
            # Not the global generator, which two processes may have given the same seed.
            time.sleep(random.SystemRandom().uniform(0, _MAX_BACKOFF_SECONDS))

    def __exit__(self, *_: object) -> None:
        self._release()

    def is_held(self) -> bool:
        """Return False if another contender has removed this lock as stale."""
        return self._tag in self._list_lock_tags()

    def _try_acquire(self) -> bool:
        self._tag = LOCK_TAG_PREFIX + uuid.uuid4().hex
        self._client.set_registered_model_tag(self._name, self._tag, "held")
        if self._list_lock_tags() == [self._tag]:
            return True
        self._release()
        return False

    def _release(self) -> None:
        self._client.delete_registered_model_tag(self._name, self._tag)

    def _list_lock_tags(self) -> list[str]:
        tags = self._client.get_registered_model(self._name).tags
        return [tag for tag in tags if tag.startswith(LOCK_TAG_PREFIX)]
