import pytest

from pipeline.schemas.config import SCHEMA
from search_spaces import load_space


@pytest.fixture
def load_yaml(tmp_path):
    """Return a function that loads a space from YAML text."""

    def load_yaml(text, encoding="utf-8"):
        (path := tmp_path / "custom.yaml").write_bytes(text.encode(encoding))
        return load_space(str(path), SCHEMA)

    return load_yaml
