import numpy as np
import pytest

from data_prep import prepare
from data_prep.sources.glyphs import get_letter_label, render_letters
from tests.data_prep.helpers import SPLIT_NAMES, count_classes, read_images_by_class, write_file

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def glyphs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("glyphs")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("FEWSHOT_CACHE", str(directory / "cache"))
        return prepare("glyphs", directory / "out")


@pytest.fixture(scope="module")
def candidate_labels():
    """The class names before homoglyphs are removed."""
    return set(map(get_letter_label, render_letters()))


def test_glyphs_are_split_by_script(glyphs):
    assert (glyphs.name, glyphs.size, glyphs.channels, glyphs.kind) == ("glyphs", 28, 1, "drawing")
    train_count, val_count, test_count = count_classes(glyphs)
    assert train_count >= 200
    assert min(val_count, test_count) >= 60
    scripts = [
        {label.split("/")[0] for label in glyphs.split(name).classes} for name in SPLIT_NAMES
    ]
    assert sum(map(len, scripts)) == len(set.union(*scripts))
    assert not glyphs.manifest.duplicates


@pytest.mark.parametrize(
    "homoglyphs",
    [
        {"latin/capital a", "greek/capital alpha", "cyrillic/capital a"},
        {"latin/capital o", "latin/small o", "armenian/capital oh", "tifinagh/yar"},
        {"latin/capital s", "latin/small s", "armenian/capital tiwn", "cyrillic/capital dze"},
        {"latin/small h", "armenian/small ho", "cyrillic/small shha"},
        {"latin/capital x", "latin/small x", "greek/capital chi", "cyrillic/small ha"},
    ],
)
def test_at_most_one_homoglyph_is_kept(glyphs, candidate_labels, homoglyphs):
    classes = {label for name in SPLIT_NAMES for label in glyphs.split(name).classes}
    assert homoglyphs <= candidate_labels
    assert "latin/capital e" in classes
    assert len(homoglyphs & classes) <= 1


def test_nearest_class_mean_on_pixels_scores_between_30_and_50_percent(glyphs):
    split = glyphs.split("test")
    images = (
        split.take(np.arange(len(split))).reshape(len(split.classes), 40, -1).astype(np.float32)
    )
    rng = np.random.default_rng(0)
    is_correct = []
    for _ in range(200):
        episode = images[rng.choice(len(images), 5, replace=False)][:, rng.permutation(40)[:20]]
        distances = np.square(episode[:, 5:, None] - episode[:, :5].mean(1)).sum(-1)
        is_correct.append(distances.argmin(-1) == np.arange(5)[:, None])
    assert 0.3 < np.mean(is_correct) < 0.5


def test_glyphs_are_deterministic(glyphs, output_directory):
    regenerated = prepare("glyphs", output_directory)
    assert regenerated.fingerprint == glyphs.fingerprint
    assert {len(images) for images in read_images_by_class(regenerated).values()} == {40}


def test_glyphs_saved_as_files_are_not_near_duplicates(glyphs, source_directory, output_directory):
    split = glyphs.split("val")
    for row, pixels in enumerate(split.take(np.arange(800))):
        write_file(source_directory / f"letter{row // 40}" / f"{row}.png", pixels[..., 0])
    dataset = prepare(source_directory, output_directory, closed_set=True)
    assert len(set(dataset.split("train").groups)) == 800
