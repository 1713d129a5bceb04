"""Parse YAML within limits, so that no file causes a long delay or an unexpected exception."""

from pathlib import Path
from typing import Any

import yaml

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_NODE_COUNT = 5_000
MAX_SCALAR_LENGTH = 1_000


class _StrictLoader(yaml.CSafeLoader):
    """Rejects duplicate keys, of which PyYAML keeps the last, and locates invalid values."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._checked_nodes: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Merging adds keys to `node`, which its own keys may override, so it is checked only once.
        if node not in self._checked_nodes:
            self._checked_nodes.add(node)
            names = set()
            for key, _ in node.value:
                if (name := str(key.value)) in names:
                    line_number = key.start_mark.line + 1
                    raise yaml.YAMLError(f"duplicate key {name} on line {line_number}. Keep one.")
                names.add(name)
        super().flatten_mapping(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
            value_type = node.tag.rpartition(":")[2].replace("timestamp", "date")
            raise yaml.YAMLError(
                f"{node.value!r:.80} on line {node.start_mark.line + 1} is not a valid "
                f"{value_type} ({error}). Correct it, or quote it if it is a string."
            ) from None


def read_yaml_file(path: Path, max_scalar_length: int = MAX_SCALAR_LENGTH) -> Any:
    """Read and parse a YAML file. See `parse_yaml`.

    Raises:
        OSError: If the file cannot be read.
        yaml.YAMLError: If it is invalid, or exceeds a limit.
    """
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise yaml.YAMLError(f"the file is larger than {MAX_FILE_BYTES:,} bytes. Check its path.")
    return parse_yaml(content, max_scalar_length)


def parse_yaml(content: bytes, max_scalar_length: int = MAX_SCALAR_LENGTH) -> Any:
    """Parse one YAML document. Anchors and merge keys are allowed.

    Raises:
        yaml.YAMLError: If it is invalid, has a duplicate key, or exceeds a limit once its aliases
            are expanded.
    """
    try:
        _check_limits(content, max_scalar_length)
    except yaml.reader.ReaderError as error:
        raise yaml.YAMLError(
            f"the content is not UTF-8 text ({error.reason} at byte {error.position}). Check the "
            "path, or save the file as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:  # LibYAML's message does not quote the line.
        lines = content.splitlines() or [b""]
        # An unclosed bracket is reported after the last line.
        line_index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
        line = lines[line_index].decode(errors="replace")
        raise yaml.YAMLError(
            f"line {line_index + 1} ({line[:60]!r}) is invalid YAML: {error.problem}. Check its "
            "brackets, quotes and indentation, which must use spaces."
        ) from None
    return yaml.load(content, _StrictLoader)


def _check_limits(content: bytes, max_scalar_length: int) -> None:
    """Measure the document from its parser events, which needs no recursion or expansion."""
    node_count = 0
    # For each open collection: its anchor, `node_count` at its start, and its greatest depth.
    stack: list[tuple[str | None, int, int]] = []
    size_by_anchor: dict[str | None, tuple[int, int]] = {}  # node count, depth
    for event in yaml.parse(content, yaml.CSafeLoader):
        line = f"line {event.start_mark.line + 1 if event.start_mark else 1}"
        depth = len(stack)
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            stack.append((event.anchor, node_count, depth))
            node_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count, depth = stack.pop()
            size_by_anchor[anchor] = (node_count - start_count, depth - len(stack))
        elif isinstance(event, yaml.ScalarEvent):
            if len(event.value) > max_scalar_length:
                raise yaml.YAMLError(
                    f"the value on {line} is longer than {max_scalar_length:,} characters. "
                    "Check the path, or shorten the value."
                )
            node_count += 1
            size_by_anchor[event.anchor] = (1, 0)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in size_by_anchor:
                raise yaml.YAMLError(
                    f"the alias *{event.anchor} on {line} is undefined, or is inside its own "
                    "anchor. Define the anchor before it."
                )
            alias_count, alias_depth = size_by_anchor[event.anchor]
            node_count += alias_count
            depth += alias_depth
        if depth > MAX_DEPTH:
            raise yaml.YAMLError(
                f"{line} is nested more than {MAX_DEPTH} levels deep. Remove the extra levels."
            )
        if node_count > MAX_NODE_COUNT:
            raise yaml.YAMLError(
                f"there are more than {MAX_NODE_COUNT:,} values by {line}, with aliases expanded. "
                "Use fewer aliases or shorter lists."
            )
        if stack and depth > stack[-1][2]:
            stack[-1] = (*stack[-1][:2], depth)
