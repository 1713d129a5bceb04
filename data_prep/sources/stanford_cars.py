"""Read Stanford Cars as published: flat directories of images, with labels in MATLAB files."""

from collections.abc import Iterator
from pathlib import Path

from data_prep.collection import ImageCollection, ImageRecord, normalize_name
from data_prep.errors import DataError

# Image file names repeat across these directories, so each has its own annotation file.
_ANNOTATION_FILE_BY_DIRECTORY = {
    "cars_train": "cars_train_annos.mat",
    "cars_test": "cars_test_annos_withlabels.mat",
    "car_ims": "cars_annos.mat",
}


def find_cars_directories(images: list[str]) -> list[str]:
    """Return the parent directories of `images` that have a Stanford Cars directory name."""
    parents = {image.rpartition("/")[0] for image in images}
    matches = sorted(path for path in parents if Path(path).name in _ANNOTATION_FILE_BY_DIRECTORY)
    # `car_ims` contains all images of the other two.
    return [directory for directory in matches if directory.endswith("car_ims")] or matches


def read_stanford_cars(
    root: Path, images: list[str], annotation_files: list[str]
) -> ImageCollection:
    """Label `images` from `annotation_files`. Both are relative to `root`.

    Raises:
        DataError: If the annotation file of an image directory is missing or corrupt.
    """
    collection = ImageCollection([], benchmark="stanford_cars")
    annotation_paths = {Path(file).name: root / file for file in annotation_files}
    label_by_image: dict[str, str] = {}
    for directory in find_cars_directories(images):
        annotation_name = _ANNOTATION_FILE_BY_DIRECTORY[Path(directory).name]
        if annotation_name not in annotation_paths:
            raise DataError(
                f"The labels of {directory} are in {annotation_name}, which is missing. Put it "
                "next to that directory. (car_devkit.tgz has the labels of cars_train only.)"
            )
        for filename, label in _iter_annotations(annotation_paths[annotation_name]):
            label_by_image[f"{directory}/{filename}"] = label
    for image in images:
        path = normalize_name(image)
        if image in label_by_image:
            collection.items.append(ImageRecord(label_by_image[image], path, str(root / image)))
        else:
            collection.skipped.append({"path": path, "reason": "not annotated"})
    return collection


def _iter_annotations(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the file name and class number of each annotated image."""
    from scipy.io import loadmat

    try:
        rows = loadmat(path)["annotations"].ravel()
        path_column = "fname" if "fname" in rows.dtype.names else "relative_im_path"
        for row in rows:
            yield Path(row[path_column].item()).name, str(row["class"].item())
    except Exception as error:  # SciPy raises many exception types for corrupt files.
        raise DataError(
            f"Cannot read labels from {path.name} ({error}). Download it again."
        ) from None
