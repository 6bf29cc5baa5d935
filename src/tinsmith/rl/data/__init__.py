"""From the names in `[data]` to the examples that a run draws: sources, then rows, then examples."""
