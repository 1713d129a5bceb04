"""The database of a run's study: SQLite in the run directory, or PostgreSQL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import optuna
import sqlalchemy
from optuna.exceptions import StorageInternalError
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from pipeline.core.atomic_io import read_versioned_json, write_versioned_json
from pipeline.core.errors import RunError, UserError, redact_password
from pipeline.schemas.run_directory import RunDirectory
from pipeline.tuning.sqlite_storage import SqliteStorage

URL_VARIABLE = "FEWSHOT_STUDY_URL"
"""Not an option, because every user of the machine can read a password on a command line."""

_FORMAT_VERSION = 1
_CONNECT_TIMEOUT_SECONDS = 10
_ADVISORY_LOCK_ID = 0x66657773


class StudyStorage:
    """Opens the study of the run in `directory`, and translates database errors."""

    def __init__(self, directory: RunDirectory, plan_id: str) -> None:
        self._directory = directory
        self._postgres_text = os.environ.get(URL_VARIABLE, "")
        if self._postgres_text:
            self._url = url = _parse_postgres_url(self._postgres_text)
            self.study_name = f"search-{plan_id}"
            self.location = str(
                URL.create("postgresql", None, None, url.host, url.port, url.database)
            )
        else:
            self._url = URL.create("sqlite", database=str(directory.study_database))
            self.study_name = "search"
            self.location = directory.study_database.name

    def open(self) -> tuple[optuna.storages.BaseStorage, optuna.Study]:
        """Create or load the study. Raise UserError if it existed before and is now missing."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        location_file, recorded_location = self._directory.study_location_file, None
        if location_file.exists():
            recorded_location = read_versioned_json(location_file, _FORMAT_VERSION)["place"]
        try:
            # The trials of a new, empty study would resume from the lost study's checkpoints.
            has_database = self._postgres_text or self._directory.study_database.exists()
            storage = self._connect() if has_database or not recorded_location else None
            if not storage or (
                recorded_location and self.study_name not in optuna.get_all_study_names(storage)
            ):
                raise UserError(
                    f"the study of {self._directory.path} was stored in {recorded_location}, and "
                    f"is not in {self.location}. Set {URL_VARIABLE} as it was then, restore the "
                    "study, or pass a different --out."
                )
            study = optuna.create_study(
                storage=storage,
                study_name=self.study_name,
                direction="maximize",
                load_if_exists=True,
            )
        except (SQLAlchemyError, StorageInternalError) as error:
            remedy = (
                f"Check {URL_VARIABLE}" if self._postgres_text else "Free some space or restore it"
            )
            raise UserError(
                f"the study in {self.location} cannot be opened: "
                f"{self._format_cause(error)}. {remedy}."
            ) from None
        if recorded_location != self.location:
            write_versioned_json(location_file, _FORMAT_VERSION, {"place": self.location})
        return storage, study

    def _connect(self) -> optuna.storages.BaseStorage:
        url_text = self._url.render_as_string(hide_password=False)
        if not self._postgres_text:
            return SqliteStorage(url_text)
        options = {
            "pool_pre_ping": True,
            "connect_args": {"connect_timeout": _CONNECT_TIMEOUT_SECONDS},
        }
        try:
            engine = sqlalchemy.create_engine(self._url, poolclass=sqlalchemy.NullPool, **options)
        except ImportError:
            raise UserError(
                f"{URL_VARIABLE} needs psycopg. Install it: pip install '.[postgres]' "
                "in the checkout."
            ) from None
        with engine.begin() as connection:
            # Searches that create Optuna's tables concurrently would crash.
            connection.execute(sqlalchemy.func.pg_advisory_xact_lock(_ADVISORY_LOCK_ID).select())
            return optuna.storages.RDBStorage(url_text, engine_kwargs=options)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert a database error to a RunError that has a remedy and no password."""
        try:
            yield
        except (SQLAlchemyError, StorageInternalError) as error:
            raise RunError(
                f"the study in {self.location} cannot be written: {self._format_cause(error)}. Its "
                "existing trials are intact. Fix that, and run the same command again to resume."
            ) from None

    def _format_cause(self, error: BaseException) -> str:
        """Return the database driver's message, without the query."""
        while isinstance(error, SQLAlchemyError | StorageInternalError) and error.__cause__:
            error = error.__cause__
        return redact_password(str(error), self._postgres_text).partition("\n")[0]


def _parse_postgres_url(text: str) -> URL:
    try:
        url = sqlalchemy.make_url(text)
    except (SQLAlchemyError, ValueError):
        url = None
    if not url or url.get_backend_name() not in ("postgres", "postgresql") or "@" in str(url.host):
        raise UserError(
            f"{URL_VARIABLE} is not of the form postgresql://USER:PASSWORD@HOST/DATABASE, with "
            "any @ in the password written as %40. Correct it, or unset it to store the study in "
            "--out."
        )
    return url.set(drivername="postgresql+psycopg")
