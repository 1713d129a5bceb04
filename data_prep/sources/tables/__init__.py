"""Label image files from tables: CSV, TSV, `path label` lists, JSON Lines and JSON.

`parsing` reads a file into a `Table`, `columns` finds its paths and labels, `labeling` converts
its rows to images, and `selection` decides between a directory's tables and its subdirectories.
"""
