"""Parsing and validation of space files and overrides."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.schemas.config import KEYS, SCHEMA
from search_spaces import SpaceError, load_space


@pytest.mark.parametrize("reference_only", [False, True])
def test_an_override_activates_the_parameters_that_depend_on_it(reference_only):
    space = load_space("auto", SCHEMA, ["model.head=gnn"], reference_only=reference_only)
    assert (space.reference["model.grid"], space.reference["model.projection"]) == (3, 128)
    assert bool(space.parameters) != reference_only


def test_a_default_outside_the_searched_range_becomes_the_midpoint(load_yaml):
    space = load_yaml("search: {train.lr: {log: [0.01, 1]}, train.way: {int: [2, 6]}}")
    assert (space.reference["train.lr"], space.reference["train.way"]) == (pytest.approx(0.1), 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_crlf_nested_keys_and_number_formats_are_accepted(load_yaml, encoding):
    expected = load_yaml("reference:\n  train.lr: 0.001\nsearch:\n  model.layers: {int: [1, 2]}\n")
    text = (
        "# café\r\nreference:\r\n  train:\r\n    lr: 1e-3\r\n"
        "search:\r\n  model:\r\n    layers: {int: ['1', 2.0]}"
    )
    assert load_yaml(text, encoding) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a reference section"),
        ("serach: {}", "Did you mean 'search'"),
        ("format_version: 2", "this release reads 1"),
        ("reference: [a", "line 1"),
        ("reference: {train.lrr: 1}", "Did you mean 'train.lr'"),
        ("reference: {model.head: protonett}", "Did you mean 'protonet'"),
        ("reference: {model.prototypes: 2.5}", "model.prototypes must be an integer"),
        ("reference: {model.prototypes: true}", "model.prototypes must be an integer"),
        ("reference: {train.lr: .nan}", "train.lr must be a number"),
        ("reference:\n  train.lr: 0,001", "train.lr must be a number such as 0.001"),
        ("reference:\n  seed: 1\n  seed: 2", "duplicate key seed on line 3"),
        ("reference: {train.lr: 1, train: {lr: 2}}", "duplicate key train.lr under reference"),
        ("reference: {model.layer_weights: [1, 2]}", "has 2 weights"),
        ("reference: {model.projection: 64}", "needs a model.grid"),
        ("reference: {model.backbone: conv4_pooled, train.size: 8}", "at least 16 px"),
        ("search: {model.backbone: {choice: [conv4, rsnet12]}}", "Did you mean 'resnet12'"),
        ("search: {train.lr: [1, 2]}", "needs a distribution"),
        ("grid: {train.lr: {log: [1, 2]}}", "a grid runs every value"),
        ("grid: {model.layer_weights: [learned, searched]}", "a grid runs every value"),
        ("grid: {model.prototypes: [50, 30, 50]}", "lists a value twice"),
        ("grid: {model.grid: [0]}\nsearch: {model.width: {int: [2, 64]}}", "Keep one"),
        ("reference: {model.head: maml, model.frozen: true}", "Set model.frozen=false"),
        ("reference: {model.head: maml}\nsearch: {model.layers: {int: [1, 2]}}", "model.layers=1"),
        ("reference: {model.layers: 2, model.fusion: embeddings}", "Set model.projection"),
        ("reference: {model.backbone: timm/any, model.input_size: 28}", "at least 32"),
        ("reference: {model.backbone: tim/resnet18}", "timm/NAME"),
        ("search: {train.lr: {loguniform: [1, 2]}}", "Choose from: choice, int, uniform, log"),
        ("search: {train.lr: {log: [2, 1]}}", "low below high"),
        ("search: {train.weight_decay: {log: [0, 1]}}", "above zero"),
        ("search: {model.layers: {log: [1, 2]}}", "Use int or choice"),
        ("search: {eval.shot: {choice: [1, 5]}}", "all trials must share it"),
        (
            "search: {model.backbone: {choice: [conv4, conv3]}, model.layers: {int: [1, 4]}}",
            "conv3 has 3 blocks",
        ),
        (
            "search: {model.scale: {log: [1, 99], when: {model.layers: 2}}, "
            "model.layers: {int: [1, 2]}}",
            "must come before it",
        ),
        ("reference: {train.lr: 5}\nsearch: {train.lr: {log: [1, 2]}}", "outside the searched"),
    ],
)
def test_an_invalid_space_raises_an_error_that_names_the_cause(load_yaml, text, message):
    with pytest.raises(SpaceError, match=re.escape(message)):
        load_yaml(text)


@given(st.sampled_from(list(KEYS)), st.text('0123456789.-e[],:{} autrnif"*&!', max_size=8))
def test_any_override_is_applied_or_raises_an_error_that_names_its_key(key, text):
    try:
        space = load_space("lmpnet", SCHEMA, [f"{key}={text}"])
    except SpaceError as error:
        assert key in str(error)
    else:
        assert key not in space.parameters
