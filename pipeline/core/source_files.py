"""The one definition of which files are this project's source, and which a plug-in's."""

import importlib
import shutil
import site
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from fsl_models import get_plugin_module

PROJECT_PACKAGES = ("data_prep", "fsl_models", "pipeline", "search_spaces")
PROJECT_ROOT = Path(__file__).parents[2]
# A plug-in's package may also contain datasets and runs, which must not be copied.
_SOURCE_SUFFIXES = (".py", ".so", ".yaml", ".yml", ".json", ".toml", ".txt", ".html")


def list_source_files(sources: Iterable[Path]) -> dict[str, Path]:
    """List the code and data files of top-level modules and packages.

    Args:
        sources: The file of each module, or the directory of each package.

    Returns:
        Absolute paths, by path relative to the import root, in sorted order.
    """
    return {
        str(path.relative_to(source.parent)): path
        for source in sorted(sources)
        for path in (sorted(source.rglob("*")) if source.is_dir() else [source])
        if path.suffix in _SOURCE_SUFFIXES and path.is_file()
    }


def list_project_files() -> dict[str, Path]:
    """Return `list_source_files` of this project's packages."""
    return list_source_files(PROJECT_ROOT / package for package in PROJECT_PACKAGES)


def copy_source_files(files: Mapping[str, Path], target_directory: Path) -> None:
    """Copy the output of `list_source_files`, so that `target_directory` is an import root."""
    for relative_path, path in files.items():
        (target := target_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def find_plugin_sources(component_names: Iterable[str]) -> set[Path]:
    """Find each plug-in's module or package, and the sibling modules that it imports.

    Installed libraries are excluded, because a partial copy of one would shadow the original.

    Args:
        component_names: Values of `model.head` and `model.backbone`. Built-in names are ignored.
    """
    module_names = filter(None, map(get_plugin_module, component_names))
    modules = [importlib.import_module(name) for name in module_names]
    plugins = filter(None, (_get_source(module.__name__.partition(".")[0]) for module in modules))
    site_directories = {
        Path(path) for path in (*site.getsitepackages(), site.getusersitepackages())
    }
    import_roots = {plugin.parent for plugin in plugins} - site_directories
    imported = {name for name in list(sys.modules) if "." not in name}
    sources = filter(None, map(_get_source, imported - {"__main__", *PROJECT_PACKAGES}))
    return {source for source in sources if source.parent in import_roots}


def _get_source(module_name: str) -> Path | None:
    """Return the file of an imported top-level module, or the directory of a package."""
    attributes = getattr(sys.modules[module_name], "__dict__", {})
    location = next(iter(attributes.get("__path__", ())), attributes.get("__file__"))
    return Path(location).absolute() if location else None
