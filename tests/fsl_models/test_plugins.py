"""Loading of heads and backbones from a user's module."""

import re
import sys

import pytest
import torch

from fsl_models import ModelError, get_head_entry, get_plugin_module
from pipeline.schemas.config import SCHEMA
from search_spaces import SpaceError, load_space
from tests.support import ROOT, create_test_model

INVALID_PLUGINS_SOURCE = """
calls = []

def function(*args, **kwargs):
    calls.append(args)

class UnrelatedClass:
    def __init__(self, *args, **kwargs):
        calls.append(args)

class AbstractHead(Head):
    pass
"""


@pytest.fixture(autouse=True)
def plugin_directory(tmp_path, monkeypatch):
    """Write the example from docs/models.md to a working directory that is not on `sys.path`."""
    example, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S)
    (tmp_path / "mine.py").write_text(example + INVALID_PLUGINS_SOURCE)
    (tmp_path / "broken.py").write_text("import missing_dependency")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("head_name", ["mine:ManhattanHead", "maml"])
def test_documented_example_loads_and_trains(head_name):
    load_space("protonet", SCHEMA, [f"model.head={head_name}", "model.backbone=mine:TwoBlocks"])
    model = create_test_model(head=head_name, backbone="mine:TwoBlocks")
    images, labels = torch.randn(6, 3, 8, 8), torch.arange(3)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model.loss(images, labels, labels, 3))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_plugin_head_ignores_max_shot_and_supports_neither_cuda_graph_nor_vmap():
    model, entry = (
        create_test_model(head="mine:ManhattanHead"),
        get_head_entry("mine:ManhattanHead"),
    )
    images, labels = torch.randn(6, 3, 8, 8), torch.arange(3)
    expected = model.loss(images, labels, labels, 3)
    assert torch.equal(model.loss(images, labels, labels, 3, max_shot=1), expected)
    assert not (entry.supports_cuda_graph or entry.supports_vmap or model.supports_vmap)


@pytest.mark.parametrize("option", ["head", "backbone"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine:function", "has the wrong type"),
        ("mine:UnrelatedClass", "has the wrong type"),
        ("mine:calls", "has the wrong type"),
        ("mine:Missing", "does not exist"),
        ("missing:Plugin", "Run from the directory that contains it"),
        ("missing.submodule:Plugin", "Run from the directory that contains it"),
        ("broken:Plugin", "No module named 'missing_dependency'"),
        ("mine:calls.clear", "Use module:Class"),
        ("mine.__main__:Plugin", "Use module:Class"),
        ("directory/mine.py:Plugin", "Use module:Class"),
        (":Plugin", "Use module:Class"),
    ],
)
def test_invalid_plugin_is_rejected_without_being_called(option, name, message):
    with pytest.raises(SpaceError, match=re.escape(message)):
        load_space("lmpnet", SCHEMA, [f"model.{option}={name}"])
    # Loading a saved model builds it directly, without search space validation.
    with pytest.raises(ModelError, match=re.escape(message)):
        create_test_model(**{option: name})
    assert not getattr(sys.modules.get("mine"), "calls", [])


def test_head_with_abstract_methods_is_rejected():
    with pytest.raises(ModelError, match="Define adapt, as_support, similarity"):
        create_test_model(head="mine:AbstractHead")


def test_backbone_with_fewer_blocks_than_output_layers_is_rejected():
    with pytest.raises(ModelError, match="has 2 blocks"):
        create_test_model(backbone="mine:TwoBlocks", layers=3)


def test_get_plugin_module_returns_none_for_registered_and_timm_names():
    names = ["conv4", "timm/hf-hub:someone/model", "lab.heads:Mine"]
    assert list(map(get_plugin_module, names)) == [None, None, "lab.heads"]
