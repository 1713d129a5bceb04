"""Errors, atomic file writes, progress display and device selection."""
