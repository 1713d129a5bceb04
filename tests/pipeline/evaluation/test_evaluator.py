import numpy as np
import pytest
import torch

from pipeline.core.errors import DivergedError
from pipeline.data.episodes import EpisodeSampler, RngStream, make_episode_labels
from pipeline.data.images import load_images
from pipeline.evaluation.evaluator import evaluate_episodes
from pipeline.schemas.options import EpisodeShape
from tests.support import CPU, create_test_model

SHAPE = EpisodeShape(way=4, shot=2, query=5)


@pytest.fixture
def split(blobs):
    return blobs.split("val")


@pytest.fixture
def episodes(split):
    return EpisodeSampler(split.counts, SHAPE, seed=0).sample_episodes(RngStream.SCORING, range(12))


@torch.no_grad()
def compute_uncached_accuracy(model, split, rows):
    """Score one episode, embedding one query at a time."""
    support_labels, query_labels = make_episode_labels(SHAPE)
    support, queries = load_images(split, rows, CPU).split([len(support_labels), len(query_labels)])
    state = model.adapt(model.embed(support).as_support, torch.tensor(support_labels), SHAPE.way)
    predictions = [
        model.score(state, model.embed(query).as_query).argmax().item()
        for query in queries.split(1)
    ]
    return 100 * np.mean(predictions == query_labels)


@pytest.mark.parametrize("head", ["lmpnet", "protonet"])
def test_accuracies_do_not_depend_on_the_embedding_cache(split, episodes, head):
    model = create_test_model(head=head, layers=2).eval()
    expected = [compute_uncached_accuracy(model, split, rows) for rows in episodes.rows]
    for cache_bytes in (10**9, 80_000, 10_000, 0):
        output = evaluate_episodes(model, split, episodes, cache_bytes)
        assert output.accuracies == pytest.approx(expected), cache_bytes


@pytest.mark.parametrize(("cache_bytes", "pass_count"), [(10**9, 1), (30_000, 2)])
def test_an_image_is_embedded_once_or_at_most_twice_with_a_small_cache(
    split, episodes, cache_bytes, pass_count
):
    model, batch_sizes = create_test_model(), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    evaluate_episodes(model, split, episodes, cache_bytes)
    # One extra image is embedded first, to measure the size of an embedding.
    embeddings_per_image = (sum(batch_sizes) - 1) / len(np.unique(episodes.rows))
    assert pass_count - 1 < embeddings_per_image <= pass_count


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nan_weights_raise_diverged_error(split, episodes, precision):
    model = create_test_model(precision=precision)
    model.heads[0].gates.weight.data[0] = torch.nan
    with pytest.raises(DivergedError):
        evaluate_episodes(model, split, episodes)
