"""A restricted unpickler that loads only arrays and built-in containers, and cannot run code.

NumPy's constructors are not exposed either: with an object dtype, they would interpret the file's
bytes as pointers. The replacements here validate their arguments and reject such dtypes.
"""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any, Literal

import numpy as np

from data_prep.errors import DataError


def load_pickle(path: Path) -> Any:
    """Load a pickle that contains only arrays of numbers or strings, and built-in containers.

    Python 2 strings are returned as bytes, except for the keys of a top-level dict.

    Raises:
        DataError: If the pickle is corrupt, or refers to any other type or function.
    """
    try:
        with path.open("rb") as file:
            content = _RestrictedUnpickler(file, encoding="bytes").load()
    except _ForbiddenObjectError as error:
        raise DataError(
            f"{path.name} was rejected: it contains {error}. Only arrays and built-in containers "
            "are loaded, because other objects can run code. Save it as an npz file, or as images."
        ) from None
    except Exception as error:  # A corrupt pickle can raise almost any exception type.
        raise DataError(
            f"{path.name} is corrupt, or is not a pickle ({error!r}). Download it again."
        ) from None
    if isinstance(content, dict):
        return {to_str(key): value for key, value in content.items()}
    return content


def to_str(value: object) -> str:
    """Decode bytes as UTF-8, escaping invalid ones, and convert any other value with `str`."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


class _ForbiddenObjectError(Exception):
    """The pickle contains the object that the message describes."""


class _DtypeSpec:
    """Replaces `numpy.dtype`, and records only the type code."""

    def __init__(self, code: object) -> None:
        self.code = to_str(code)

    def __setstate__(self, state: tuple[object, ...]) -> None:
        byte_order = to_str(state[1])
        self.code = byte_order + self.code


def _to_safe_dtype(spec: _DtypeSpec) -> np.dtype[Any]:
    if not re.fullmatch(r"[<>|=]?[biufSU]\d+", spec.code):
        raise _ForbiddenObjectError(f"an array of type {spec.code}")
    return np.dtype(spec.code)


class _SafeArray(np.ndarray[Any, Any]):
    """An array that validates its dtype when it is unpickled."""

    def __setstate__(self, state: Any) -> None:
        shape, dtype, is_fortran_order, data = state[-4:]
        super().__setstate__((1, shape, _to_safe_dtype(dtype), is_fortran_order, data))


def _make_array(
    data: object, dtype: _DtypeSpec, shape: Any, order: Literal["C", "F"]
) -> _SafeArray:
    if not isinstance(data, bytes | bytearray):
        raise _ForbiddenObjectError("an array that is a view of another object's memory")
    return np.frombuffer(data, _to_safe_dtype(dtype)).reshape(shape, order=order).view(_SafeArray)


# Each global that a pickle may refer to, and the replacement that it receives.
_ALLOWED_GLOBALS: dict[str, Any] = {
    "numpy.ndarray": None,  # Only passed as an argument to `_reconstruct`.
    "numpy.dtype": lambda code, *_: _DtypeSpec(code),
    "numpy.core.multiarray._reconstruct": lambda *_: _SafeArray(0, np.uint8),
    "numpy.core.multiarray.scalar": lambda dtype, data: _make_array(data, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _make_array,
    "_codecs.encode": lambda string, _: str.encode(string, "latin1"),  # bytes, before protocol 3
    "collections.OrderedDict": lambda *items: OrderedDict(*items),
    "collections.defaultdict": lambda *_: {},
    "builtins.list": lambda *items: list(*items),
    "builtins.set": lambda *items: set(*items),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("._core.", ".core.").replace("__builtin__", "builtins")
        if key not in _ALLOWED_GLOBALS:
            raise _ForbiddenObjectError(f"{module}.{name}")
        return _ALLOWED_GLOBALS[key]
