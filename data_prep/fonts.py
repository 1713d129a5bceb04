"""Locate the fonts bundled with Matplotlib, without importing it."""

from importlib.util import find_spec
from pathlib import Path

from data_prep.errors import DataError


def get_font_path(name: str) -> str:
    """Return the path of the bundled TrueType font `name`, such as "DejaVuSans".

    Raises:
        DataError: If Matplotlib is not installed.
    """
    spec = find_spec("matplotlib")
    if spec is None or spec.origin is None:
        raise DataError("Preparing data needs Matplotlib's fonts. Run `pip install matplotlib`.")
    return str(Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / f"{name}.ttf")
