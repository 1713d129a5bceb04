"""Model construction and serialization."""
