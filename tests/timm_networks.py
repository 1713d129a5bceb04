"""Small timm networks with random weights, saved like published ones, so that tests run offline."""

import torch


def save_network(directory, architecture, seed=0, **arguments):
    """Write a timm model directory, and return its backbone name and the network in eval mode.

    All weights are perturbed, because a newly initialized norm or layer scale has little effect.
    """
    import timm  # Not at module level, where it would slow down the collection of the unit tests.

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        network = timm.create_model(architecture, num_classes=0, **arguments).eval()
        for parameter in network.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.dim() == 1 else 0.02)
    timm.models.save_for_hf(network, directory, model_args=arguments, safe_serialization=True)
    return f"local-dir:{directory}", network
