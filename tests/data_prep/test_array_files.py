import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from data_prep import DataError, prepare
from data_prep.sources.safe_pickle import load_pickle
from tests.data_prep.helpers import make_pixels, read_images_by_class, write_file


class CallOnUnpickle:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    numpy_strategies.arrays(
        numpy_strategies.integer_dtypes() | numpy_strategies.floating_dtypes(),
        numpy_strategies.array_shapes(),
    ),
    st.integers(0, 5),
    st.sampled_from("CF"),
)
def test_arrays_and_containers_round_trip(tmp_path_factory, array, protocol, order):
    value = {"a": np.asarray(array, order=order), "b": OrderedDict(c=[np.int64(3), b"\xff", {1}])}
    path = write_file(tmp_path_factory.getbasetemp() / "a.pkl", pickle.dumps(value, protocol))
    loaded = load_pickle(path)
    np.testing.assert_array_equal(loaded["a"], array)
    assert loaded["b"] == {"c": [3, b"\xff", {1}]}


def test_python2_pickle_is_loaded(tmp_path):
    python2_pickle = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x02\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfetbs."
    )
    assert load_pickle(write_file(tmp_path / "a.pkl", python2_pickle))["data"].tolist() == [7, 254]


def test_pickle_cannot_run_code(tmp_path, output_directory):
    marker_path = tmp_path / "marker"
    path = write_file(
        tmp_path / "a.pkl", pickle.dumps({"data": CallOnUnpickle(os.mkdir, str(marker_path))})
    )
    with pytest.raises(DataError, match=r"rejected: it contains \w+\.mkdir"):
        prepare(path, output_directory)
    np.savez(
        tmp_path / "b.npz",
        images=np.array([CallOnUnpickle(os.mkdir, str(marker_path))]),
        labels=[0],
    )
    with pytest.raises(DataError, match=r"b\.npz"):
        prepare(tmp_path / "b.npz", output_directory)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.array([None]), "contains an array of type .O"),
        (CallOnUnpickle(np.ndarray, (1,), "O", bytes(8)), "not callable"),
        (CallOnUnpickle(eval, "1"), r"contains builtins\.eval"),
    ],
)
def test_object_arrays_and_builtins_are_rejected(tmp_path, value, message):
    with pytest.raises(DataError, match=message):
        load_pickle(write_file(tmp_path / "a.pkl", pickle.dumps(value)))


@pytest.mark.parametrize("name", ["a.pkl", "a.npz", "a.tar.gz", "a.zip"])
def test_html_with_dataset_extension_is_rejected(tmp_path, output_directory, name):
    with pytest.raises(DataError, match=f"{name}.*Download it again"):
        prepare(write_file(tmp_path / name, "<html>Quota exceeded</html>"), output_directory)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_custom_npz_channels_first_or_last(tmp_path, output_directory, axes):
    images = np.stack([make_pixels("b"), make_pixels("a")])
    np.savez(tmp_path / "a.npz", images=images.transpose(axes), labels=["b", "a"])
    dataset = prepare(tmp_path / "a.npz", output_directory)
    assert np.array_equal(read_images_by_class(dataset)["a"], images[1:])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weights": [1]}, "its keys are weights"),
        ({"x": np.zeros((2, 8, 8, 3)), "y": [0, 1]}, "pixels are float64"),
        ({"x": np.zeros((2, 8, 8, 3), np.uint8), "y": [0]}, "2 images and 1 labels"),
    ],
)
def test_unsupported_npz_layouts_are_rejected(tmp_path, output_directory, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(DataError, match=message):
        prepare(tmp_path / "a.npz", output_directory)
