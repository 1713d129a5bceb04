"""`make gpu`: the GPU tests and benchmarks, as one report within a time limit."""
