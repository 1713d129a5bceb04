"""The commands and examples in README.md and docs/."""

import argparse
import ast
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from PIL import Image

from tests.docs_commands import extract_snippets, parse_module_command
from tests.pipeline.mlflow_store import find_free_port, run_server
from tests.support import QUICK_OVERRIDES, ROOT, format_set_options

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]
# Optional groups, an ellipsis or a one-letter metavar.
PLACEHOLDER = re.compile(r"\[--|\(--|\.\.\.| [A-Z]( |$)")


class ParserCaptured(Exception):
    """Raised in place of parsing, with the parser as its argument."""


def capture_parser(module_name, arguments):
    """Return the parser that the module's `main` builds, without running the command."""

    def raise_parser(parser, *_):
        raise ParserCaptured(parser)

    main = import_module(module_name).main
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ParserCaptured) as captured:
        patch.setattr(argparse.ArgumentParser, "parse_args", raise_parser)
        patch.setattr(argparse.ArgumentParser, "parse_intermixed_args", raise_parser)
        patch.setattr(sys, "argv", [module_name, *arguments])
        main()
    return captured.value.args[0]


def list_parser_options(parser):
    options = set(parser._option_string_actions)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            options.update(*map(list_parser_options, action.choices.values()))
    return options


def check_command(module_name, *arguments, is_complete=True):
    """Parse a project command. Of a synopsis or an incomplete command, check only the options."""
    line = " ".join([module_name, *arguments])
    if module_name.partition(".")[0] not in ("benchmarks", "data_prep", "pipeline"):
        return
    if (spec := find_spec(module_name)) and spec.submodule_search_locations:
        spec = find_spec(f"{module_name}.__main__")
    assert spec, line
    options = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", line))
    # Benchmarks are not imported, because some need optional packages or run on import.
    if module_name.startswith("benchmarks"):
        source = Path(spec.origin).read_text()
        if "create_pool_parser" in source:
            source += (ROOT / "benchmarks/photo_pools.py").read_text()
        assert all(f'"{option}"' in source for option in options), line
        return
    parser = capture_parser(spec.name, arguments)
    if is_complete and not PLACEHOLDER.search(line):
        with pytest.MonkeyPatch.context() as patch:
            # Otherwise a documented --quiet or --verbose would configure this process's logging.
            patch.setattr("data_prep.logging_setup.configure_logging", lambda level: None)
            parser.parse_args(arguments)
    else:
        assert options <= list_parser_options(parser), line


@pytest.mark.parametrize("page", PAGES)
def test_every_documented_command_parses(page):
    for snippet in extract_snippets(page):
        if snippet.is_python:
            ast.parse(snippet.text)
        elif command := parse_module_command(snippet.text):
            check_command(*command)
    for inline_command in re.findall(r"`(python -m [^`]*)`", (ROOT / page).read_text()):
        check_command(*parse_module_command(inline_command), is_complete=False)


def test_check_command_rejects_an_unknown_option():
    with pytest.raises(SystemExit):
        check_command("pipeline.predict", "runs/best", "--suport", "photos/", "new/")
    with pytest.raises(AssertionError):
        check_command("pipeline.evaluate", "MODEL", "[--shots", "K]")


def write_example_directories(directory, source):
    """Create the image directories that the README and the tutorial refer to."""

    def copy_images(class_directories, indices, name):
        for class_directory in class_directories:
            (target := directory / name / class_directory.name).mkdir(parents=True)
            for index in indices:
                with Image.open(class_directory / f"{index}.png") as image:
                    image.resize((56, 56)).save(target / f"IMG_{index}.jpg")

    closed_set_classes = sorted(source.glob("test/*"))[:5]
    copy_images(source.glob("*/*"), range(20), "my_images")
    copy_images(closed_set_classes, range(8), "my_photos")
    copy_images(closed_set_classes, range(8, 12), "more_photos")
    copy_images(closed_set_classes[:3], range(3), "support")
    for name in ("new_photos", "new"):
        shutil.copytree(directory / "more_photos" / closed_set_classes[0].name, directory / name)
    shutil.copy(directory / "new/IMG_8.jpg", directory / "new_photos/IMG_009.jpg")


def add_quick_options(line, command):
    """Return the shell line, with options that shorten it if it is a search or a training."""
    if command[0] not in ("pipeline.search", "pipeline.train"):
        return line
    overrides = {"train.episodes": 9} if "pretrained" in command else QUICK_OVERRIDES
    trial_options = ["--trials", "2"] if command[0] == "pipeline.search" else []
    return " ".join([line.partition("#")[0], *trial_options, *format_set_options(overrides)])


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_documented_commands_succeed(page, blobs_source, tmp_path, monkeypatch):
    """Downloads the timm backbone, unless the user's cache has it."""
    write_example_directories(tmp_path, blobs_source)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    if (user_cache := Path.home() / ".cache/fewshot-search/backbones").exists():
        test_cache = Path(os.environ["FEWSHOT_CACHE"], "backbones")
        shutil.copytree(user_cache, test_cache, dirs_exist_ok=True)
    command_count = 0
    for snippet in extract_snippets(page):
        command = [] if snippet.is_python else parse_module_command(snippet.text)
        if snippet.is_python:
            subprocess.run([sys.executable, "-c", snippet.text], cwd=tmp_path, check=True)
        elif command[:1] == ["pipeline.ui"]:
            with run_server(*command, port=find_free_port(), cwd=tmp_path):
                command_count += 1
        elif command and command[0] not in ("pip", "venv") and "cluster" not in snippet.text:
            line = add_quick_options(snippet.text, command)
            subprocess.run(line, shell=True, cwd=tmp_path, check=True)
            command_count += 1
    assert command_count >= 3
