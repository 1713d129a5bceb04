"""The on-disk format of a dataset: Arrow shards and their manifest."""
