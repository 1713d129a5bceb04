"""Regular expressions for directory names that suggest something other than a class.

Each is matched in full against the result of `to_snake_case`. `directory_roles` combines them with
the structure and the pixels.
"""

import re

from data_prep.collection import parse_split_name

_IMAGES = r"(images?|imgs?|photos?|pics|pictures|files|data|set)"

UNLABELED = re.compile(
    rf"({_IMAGES}_)?(un_?(label+ed|annotated|sorted|classified|categori[sz]ed|tagged)"
    r"|(no|non|not|without|needs?)_?(labels?|label+ed|label+ing|annotations?|annotated)"
    r"|(to|for)_?(be_)?(label|sort|predict|classify|classified|annotate|review)(l?ed|l?ing|ion)?"
    r"|(.*_)?(preds?|predict|predictions?|inference)|infer|submissions?)"
    rf"(_?{_IMAGES})?(_?\d+)?"
)
"""Says that the images have no class."""
HELD_OUT = re.compile(
    rf"((public|private|final)_)?(test|testing|val|validation|eval|evaluation|hold_?out)"
    rf"(?P<suffix>_?{_IMAGES}|_?(v|stg|stage)?_?\d+)?"
)
"""A held-out split. `valid` and `train` are left out, because both are common class names."""
CONTAINER = re.compile(
    r"((all|raw|jpeg|original|labell?ed)_?)?(images?|imgs?|data|dataset)|labell?ed|classes"
)
"""Describes the file type, and not the subject."""
MISCELLANEOUS = re.compile(
    rf"(unknown|none|dummy|all|all_classes|misc|mixed|others?|extras?|new|raw|te?mp|0|samples?"
    rf"|examples?|demo|docs?|assets|figures|plots|results?|outputs?|previews?|thumb(nail)?s?)"
    rf"(_{_IMAGES})?|{_IMAGES}"
)
"""A real class if it is laid out like the other classes, and otherwise none."""
ANNOTATION = re.compile(
    r"(.*_)?(ground_?truths?|gts?|segmentations?|annotations?|trimaps?|label_?maps?)(_.*|\d+)?"
)
"""Annotation images, and hardly ever a class."""
MASK = re.compile(r"(.*_)?(masks?|labels?|segs?|segmented|mattes?|depth)(_.*|\d+)?")
"""Annotation images, or a class such as face masks."""
BATCH = re.compile(
    r"(.*_)?(batch|chunk|shard|fold|folder|upload|export|archive|images|imgs|photos|train|data)"
    r"_?(part_?)?(\d+|(?<=_)[a-z])(_of_\d+)?|\d{3}_?(canon|nikon|apple|msdcf|media|gopro|pana)"
)
"""A numbered portion of the files."""
POSSIBLE_BATCH = re.compile(
    r"(.*_)?(part|set|session|day|week|run|roll|disk|vol|volume|cam|camera|site)"
    r"_?(\d+|(?<=_)[a-z])|(19|20)\d\d_?\d\d_?\d\d"
)
"""A numbered portion of the files, or a class such as a machine part."""


def to_snake_case(name: str) -> str:
    """Convert a name such as `GroundTruth` or `No label` to `ground_truth` or `no_label`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def parse_split_directory(name: str) -> str | None:
    """Like `parse_split_name`, but also accept numbered names such as `test1` or `train_v2`."""
    numbered = re.fullmatch(r"(train|val|valid|test)_?(v|stg|stage)?_?\d+", to_snake_case(name))
    return parse_split_name(numbered[1] if numbered else name)
