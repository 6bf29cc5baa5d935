"""The processes that compute. Rank 0 takes the engine's commands, and the other ranks repeat its calls."""
