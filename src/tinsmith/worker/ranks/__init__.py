"""The ranks of one worker: how they start or join, and how rank 0 makes the others repeat its calls."""
