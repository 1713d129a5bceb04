"""The description of a search that the client sends to the head."""

import hashlib
import json
from dataclasses import dataclass
from typing import Self

from data_prep.cache import compute_digest
from pipeline.core.errors import UserError
from pipeline.core.source_files import list_project_files

FORMAT_VERSION = 1
VERBOSITY_OPTIONS = ("--quiet", "--verbose")


@dataclass(frozen=True)
class JobSpec:
    """What the head needs to start a search. It is sent as JSON, so no shell interprets it."""

    cluster_file: str
    """The path of the cluster file on the client, for the commands that messages suggest."""
    title: str
    """The options as `status` lists them: with the client's paths, and without passwords."""
    arguments: list[str]
    """The normalized arguments of `pipeline.search`, with the head's paths."""
    environment: dict[str, str]
    """Environment variables to set for the search."""
    plugin_directories: list[str]
    """Directories to put on `PYTHONPATH`, relative to the head's home directory."""
    source_checksums: dict[str, str]
    """The result of `compute_source_checksums()` on the client."""
    command: str = "search"
    """The module of `pipeline` that receives `arguments`: `search` or `compare`."""

    @property
    def job_id(self) -> str:
        """A digest of `arguments` without verbosity, so that a repeated command finds its job."""
        arguments = [argument for argument in self.arguments if argument not in VERBOSITY_OPTIONS]
        return compute_digest(arguments)[:8]

    def to_json(self) -> str:
        """Serialize to the wire format, which heads of other releases also read."""
        return json.dumps(
            {
                "cluster_file": self.cluster_file,
                "title": self.title,
                "arguments": self.arguments,
                "environment": self.environment,
                "plugin_folders": self.plugin_directories,
                "code": self.source_checksums,
                "format_version": FORMAT_VERSION,
                **({} if self.command == "search" else {"command": self.command}),
            }
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse the output of `to_json`.

        Raises:
            UserError: The client uses a different format version.
        """
        fields = json.loads(text)
        if fields["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"the client sent job format version {fields['format_version']}, but the head "
                f"reads version {FORMAT_VERSION}. Run `ray up` again to update the head."
            )
        return cls(
            cluster_file=fields["cluster_file"],
            title=fields["title"],
            arguments=fields["arguments"],
            environment=fields["environment"],
            plugin_directories=fields["plugin_folders"],
            source_checksums=fields["code"],
            command=fields.get("command", "search"),
        )


def compute_source_checksums() -> dict[str, str]:
    """Map each source file's path, relative to the project root, to a checksum of its content."""
    return {
        relative_path: hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for relative_path, path in list_project_files().items()
    }
