"""Synthetic episode accuracies with known class effects."""


def simulate_episodes(rng, class_std, class_count=20, episode_count=600):
    """Return values [episodes] with a population mean of 0, and their classes [episodes, 5]."""
    classes = rng.random((episode_count, class_count)).argsort(1)[:, :5]
    class_effects = rng.normal(0, class_std, class_count)
    return class_effects[classes].mean(1) + rng.normal(0, 6, episode_count), classes
