"""Loading of user-defined heads and backbones, which are named `module:Class`."""

import inspect
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fsl_models.errors import ModelError

TIMM_PREFIX = "timm/"
HUB_PREFIX, LOCAL_PREFIX = "hf-hub:", "local-dir:"
_RESERVED_ARGUMENTS = ("self", "channels", "options", "width")


@dataclass(frozen=True)
class Hyperparameter:
    """A configuration key that a plug-in declares, in its class attribute `hyperparameters`.

    The key is called `head.NAME` or `backbone.NAME`. The plug-in's constructor receives its value
    as the keyword argument NAME.

    Args:
        value_type: `bool`, `int`, `float` or `str`.
        default: The value where a space, or a saved model, lacks the key.
        minimum: The smallest valid number.
        maximum: The largest valid number.
        choices: The valid strings. Empty allows any.
        increases_cost: Whether larger values are slower. The planner then times the largest.
    """

    value_type: type
    default: bool | int | float | str
    _: KW_ONLY
    minimum: float = -math.inf
    maximum: float = math.inf
    choices: tuple[str, ...] = ()
    increases_cost: bool = False


def is_timm_name(name: str) -> bool:
    """Return whether a backbone name is `timm/NAME`, `hf-hub:OWNER/NAME` or `local-dir:PATH`."""
    return name.startswith((TIMM_PREFIX, HUB_PREFIX, LOCAL_PREFIX))


def split_backbone_name(name: str) -> list[str]:
    """Return the networks that a name such as `timm/A+timm/B` concatenates, or just `[name]`."""
    return re.split(rf"\+(?={TIMM_PREFIX}|{HUB_PREFIX}|{LOCAL_PREFIX})", name)


def abbreviate_backbone_name(name: str) -> str:
    """Shorten each `timm/` network for display: `timm/resnet50.a1_in1k` becomes `resnet50`."""
    return "+".join(
        re.sub(r"^timm/|_patch\d+|\..*", "", part) if part.startswith(TIMM_PREFIX) else part
        for part in split_backbone_name(name)
    )


def get_plugin_module(name: str) -> str | None:
    """Return the module in a head or backbone name, or None if `name` is not a plug-in."""
    module_name, separator, _ = name.partition(":")
    return module_name if separator and not is_timm_name(name) else None


def load_plugin(name: str, base_class_name: str) -> Any:
    """Import a plug-in class. This adds the working directory to `sys.path`.

    `name` may come from a saved model's JSON, and the caller instantiates the result, so only a
    subclass of the base class is ever returned.

    Args:
        name: The plug-in, as `module:Class`.
        base_class_name: The class that it must derive from, as `module:Class`.

    Raises:
        ModelError: `name` is malformed, its module cannot be imported, or it is not a concrete
            subclass of the base class.
    """
    module_name, _, class_name = name.partition(":")
    identifiers = [*module_name.split("."), class_name]
    # Importing a package's `__main__` would run it.
    if not all(part.isidentifier() and not part.startswith("__") for part in identifiers):
        raise ModelError(
            f"{name!r} is not a valid plug-in name. Use module:Class, such as my_heads:MyHead for "
            "the class MyHead in my_heads.py."
        )
    # `python -m` puts the working directory on the path, but other entry points do not.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, working_directory)
    try:
        module = import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in (identifiers[0], module_name):
            remedy = "Run from the directory that contains it, or install it."
        else:
            remedy = "Fix that error in the module."
        raise ModelError(
            f"the plug-in {name} needs the module {module_name}, which cannot be imported "
            f"({type(error).__name__}: {error}). {remedy}"
        ) from error
    plugin_class = getattr(module, class_name, None)
    base_class = resolve_name(base_class_name)
    if not (isinstance(plugin_class, type) and issubclass(plugin_class, base_class)):
        problem = "does not exist" if plugin_class is None else "has the wrong type"
        raise ModelError(
            f"the plug-in {name} {problem}. Name a subclass of {base_class_name.replace(':', '.')}."
        )
    if abstract_methods := sorted(getattr(plugin_class, "__abstractmethods__", ())):
        raise ModelError(
            f"the plug-in {name} has abstract methods. Define {', '.join(abstract_methods)}."
        )
    return plugin_class


def get_declared_hyperparameters(plugin_class: Any) -> Mapping[str, Hyperparameter]:
    """Return the `hyperparameters` of a class that `load_plugin` returned.

    Raises:
        ModelError: A declaration is malformed, or the constructor does not accept its argument.
    """
    declared, class_name = plugin_class.hyperparameters, plugin_class.__name__
    example = '{"ridge": Hyperparameter(float, 0.1)}'
    if not isinstance(declared, Mapping):
        raise ModelError(f"{class_name}.hyperparameters must be a dictionary such as {example}.")
    for name, declaration in declared.items():
        prefix = f"{class_name}.hyperparameters[{name!r}]"
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise ModelError(f"{prefix} has an invalid name. Use an ASCII identifier.")
        if name in _RESERVED_ARGUMENTS:
            raise ModelError(f"{prefix} has the name of a built-in argument. Rename it.")
        if not isinstance(declaration, Hyperparameter):
            raise ModelError(f"{prefix} is {declaration!r}. Declare it as in {example}.")
        if declaration.value_type not in (bool, int, float, str):
            raise ModelError(
                f"{prefix} has the type {declaration.value_type!r}. Use bool, int, float or str."
            )
        if declaration.choices and declaration.value_type is not str:
            raise ModelError(f"{prefix} has choices, which need str. Use minimum and maximum.")
        try:
            inspect.signature(plugin_class).bind_partial(**{name: declaration.default})
        except TypeError:
            raise ModelError(
                f"{prefix} is passed to the constructor, which does not accept it. Add the "
                f"keyword argument {name} to {class_name}.__init__."
            ) from None
    return declared
