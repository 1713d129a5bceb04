"""The benchmark catalog: published class splits, downloads, and detection of copies."""
