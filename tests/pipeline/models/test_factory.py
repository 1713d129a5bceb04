import torch

from pipeline.models.factory import create_model
from pipeline.schemas.config import Config
from tests.support import CPU


def create_initial_state(seed):
    config = Config.from_values({"seed": seed, "model.width": 4, "model.prototypes": 2})
    return create_model(config, 3, CPU).state_dict()


def test_create_model_does_not_change_the_global_rng_state():
    torch.manual_seed(123)
    expected = torch.get_rng_state()
    create_initial_state(seed=0)
    assert torch.equal(torch.get_rng_state(), expected)


def test_initial_weights_depend_on_the_config_seed_and_not_on_the_global_rng():
    torch.manual_seed(1)
    expected = create_initial_state(seed=0)
    torch.manual_seed(2)
    torch.testing.assert_close(create_initial_state(seed=0), expected, rtol=0, atol=0)
    name = "backbone.blocks.0.conv.weight"
    assert not torch.equal(create_initial_state(seed=1)[name], expected[name])
