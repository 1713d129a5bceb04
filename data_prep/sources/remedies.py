"""The remedies for a source whose labels are ambiguous."""

from data_prep.errors import OptionRemedy

DIRECTORY_LABELS_REMEDY = OptionRemedy(
    "--directory-labels",
    "If the directories are the classes, pass --directory-labels.",
    "If the directories are the classes, list the images in a CSV file with the header "
    "`path,label`, and pass that file.",
)
LABEL_COLUMN_REMEDY = OptionRemedy(
    "--label-column NAME",
    "To use the table, choose the column of the classes with --label-column NAME.",
    "To use the table, reduce it to the columns `path,label`, and pass it as the source.",
)
BOTH_COLUMNS_REMEDY = OptionRemedy(
    "--path-column NAME --label-column NAME",
    "Add the header `path,label`, or pass --path-column NAME and --label-column NAME.",
    "Add the header `path,label`.",
)
