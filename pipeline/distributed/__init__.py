"""Task execution on Ray, on one machine or on a cluster."""
