"""Every malformed space, override, plan.json or cluster file gives a user error."""

import json

import pytest

from pipeline.cluster.config_file import read_cluster_file
from pipeline.core.errors import UserError
from pipeline.planning.inputs import open_space
from pipeline.schemas.config import SCHEMA
from search_spaces import SpaceError, load_space


def make_alias_chain(first_value, template, length):
    lines = [
        f"a{index}: &a{index} {template.replace('X', f'*a{index - 1}')}"
        for index in range(1, length)
    ]
    return "\n".join([f"a0: &a0 {first_value}", *lines])


MALFORMED_DOCUMENTS = {
    "nested_lists": ("seed: " + "[" * 3000 + "]" * 3000, "nested more|nesting depth"),
    "nested_blocks": ("- " * 3000 + "1", "nested more than 32"),
    "nested_aliases": (make_alias_chain("[1]", "[X]", 50), "nested more than 32"),
    "expanding_aliases": (make_alias_chain("[1]", "[X,X,X,X,X]", 20), "aliases expanded"),
    "expanding_merges": (make_alias_chain("{a: 1}", "{<<: [X,X,X,X]}", 20), "aliases expanded"),
    "recursive_alias": ("reference: &a {seed: *a}", "inside its own anchor"),
    "invalid_date": (
        "reference:\n  seed: 2024-13-01",
        "'2024-13-01' on line 2 is not a valid date",
    ),
    "invalid_date_key": ("2024-02-30: 1", "not a valid date"),
    "invalid_tagged_bool": ("seed: !!bool maybe", "not a valid bool"),
    "invalid_tagged_date": ("seed: !!timestamp soon", "not a valid date"),
    "empty_tagged_integer": ("seed: !!int ''", "not a valid int"),
    "invalid_tagged_mapping": ("seed: !!map [1]", "expected a mapping"),
    "tab_indentation": ("reference:\n\tseed: 1", r"line 2 \('\\tseed: 1'\) is invalid YAML"),
    "long_value": ("seed: " + "9" * 100_000, "longer than"),
    "long_list": ("seed: [" + "1," * 100_000 + "]", "more than 5,000 values"),
    "large_file": ("# comment\n" * 200_000, "larger than"),
    "binary_file": (b"\x89PNG\r\n\x1a\n\0\0", "not UTF-8"),
}


@pytest.fixture
def write_document(tmp_path):
    def write_document(content, name="space.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_document


@pytest.mark.parametrize("case", MALFORMED_DOCUMENTS)
def test_malformed_yaml_is_rejected(write_document, case):
    content, message = MALFORMED_DOCUMENTS[case]
    path = write_document(content)
    with pytest.raises(SpaceError, match=message):
        load_space(str(path), SCHEMA)
    with pytest.raises(UserError, match=message):
        read_cluster_file(path)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 400 + "]" * 400, "nested more than 32"),
        ("[" * 3000, "longer than 1,000"),
        ("2024-13-01", "not a valid date"),
        ("&a [*a]", "inside its own anchor"),
        ("[\udcff]", "must be a number"),
    ],
    ids=["nested", "long", "date", "recursive", "undecodable"],
)
def test_malformed_override_is_rejected(value, message):
    with pytest.raises(SpaceError, match=message):
        load_space("protonet", SCHEMA, [f"model.layer_weights={value}"])


def test_anchors_and_merge_keys_are_expanded(write_document):
    text = """
    search:
      train.lr: &range {log: [0.0001, 0.01]}
      train.weight_decay: &narrow {<<: *range, log: [0.001, 0.01]}
      pretrain.lr: {<<: *narrow}
    """
    parameters = load_space(str(write_document(text)), SCHEMA).parameters
    assert [parameter.values[0] for parameter in parameters.values()] == [0.0001, 0.001, 0.001]


@pytest.mark.parametrize(
    ("section", "keys"),
    [
        ("search", ("model.grid", "model.projection", "train.size", "pretrain.size")),
        ("grid", ("train.lr", "train.weight_decay", "pretrain.lr")),
    ],
)
def test_space_with_too_many_combinations_is_rejected(write_document, section, keys):
    def list_choices(key):
        if SCHEMA.keys[key].value_type is float:
            return [index / 1000 for index in range(1, 200)]
        return list(range(16, int(min(SCHEMA.keys[key].maximum, 200)) + 1))

    document = {section: {key: {"choice": list_choices(key)} for key in keys}}
    with pytest.raises(SpaceError, match="more than 50,000 combinations"):
        load_space(str(write_document(json.dumps(document))), SCHEMA)


def format_plan(**space_fields):
    space = load_space("protonet", SCHEMA).to_json() | space_fields
    return json.dumps({"format_version": 1, "asked": space})


def test_plan_gives_its_space(write_document):
    for name in ("auto", "layerwise", "pretrained", "ablation_layers"):
        space = load_space(name, SCHEMA)
        path = write_document(format_plan(**space.to_json()), "plan.json")
        assert open_space(str(path), []) == space


MALFORMED_PLANS = {
    "nested": ("[" * 400_000, "corrupt"),
    "nested_value": (format_plan(name="X").replace('"X"', "[" * 500 + "]" * 500), "nested more"),
    "large": (" " * 2**21, "larger than"),
    "binary": (b"\x89PNG\0", "corrupt"),
    "no_space": ('{"format_version": 1}', "corrupt"),
    "wrong_structure": (format_plan(parameters=[1]), "corrupt"),
    "wrong_value": (format_plan(reference={"model.layers": "many"}), "must be an integer"),
    "wrong_range": (
        format_plan(parameters={"train.lr": {"form": "log", "values": [1], "when": {}}}),
        "low, high",
    ),
}


@pytest.mark.parametrize("case", MALFORMED_PLANS)
def test_malformed_plan_is_rejected(write_document, case):
    content, message = MALFORMED_PLANS[case]
    with pytest.raises((SpaceError, UserError), match=message):
        open_space(str(write_document(content, "plan.json")), [])
