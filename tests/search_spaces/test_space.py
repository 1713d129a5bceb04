"""Sampling from a space, and enumerating a grid."""

import optuna
import pytest

from pipeline.schemas.config import SCHEMA
from search_spaces import format_value, load_space


def sample_configs(space, count=60):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [space.sample(study.ask()) for _ in range(count)]


def test_layer_weights_are_sampled_only_for_multiple_layers():
    configs = sample_configs(load_space("lmpnet", SCHEMA))
    weighted_configs = [config for config in configs if config["model.layer_weights"] != "learned"]
    assert {config["model.layers"] for config in weighted_configs} == {2, 3}
    for config in weighted_configs:
        assert len(config["model.layer_weights"]) == config["model.layers"]
        assert sum(config["model.layer_weights"]) == pytest.approx(1, abs=1e-3)


def test_a_sampled_config_round_trips_through_overrides():
    for config in sample_configs(load_space("lmpnet", SCHEMA), count=15):
        overrides = [f"{key}={format_value(value)}" for key, value in config.items()]
        assert load_space("lmpnet", SCHEMA, overrides).reference == config


def test_an_overridden_key_is_not_sampled():
    space = load_space("lmpnet", SCHEMA, ["train.lr=5e-1", "model.layer_weights=[1, 3]"])
    pairs = {(config["train.lr"], config["model.layers"]) for config in sample_configs(space)}
    assert pairs == {(0.5, 2)}


def test_an_inactive_parameter_keeps_its_reference_value(load_yaml):
    space = load_yaml("""
search:
  model.head: {choice: [protonet, lmpnet]}
  model.distance: {choice: [cosine], when: {model.head: protonet}}
""")
    pairs = {(config["model.head"], config["model.distance"]) for config in sample_configs(space)}
    assert pairs == {("protonet", "cosine"), ("lmpnet", "squared")}


def test_a_grid_enumerates_each_reachable_point_once_with_the_reference_first(load_yaml):
    space = load_yaml("""
grid:
  model.head: [dn4, lmpnet]
  model.prototypes: {choice: [30, 50], when: {model.head: lmpnet}}
""")
    configs = [
        space.sample(optuna.trial.FixedTrial(params)) for params in space.enumerate_grid_points()
    ]
    points = [(config["model.head"], config["model.prototypes"]) for config in configs]
    assert space.is_grid and points == [("lmpnet", 50), ("dn4", 50), ("lmpnet", 30)]
    assert space.with_overrides({"model.head": "dn4"}).enumerate_grid_points() == [{}]
