"""Configuration, and the records that a run stores. Nothing here imports torch."""
