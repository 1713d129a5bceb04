"""Everything before the first trial: input validation, profiling and the plan."""
