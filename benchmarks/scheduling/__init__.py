"""A benchmark of the driver's overhead per trial."""
