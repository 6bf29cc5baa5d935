"""The built-in sampler. `scheduler` and all that it imports are free of torch, so any backend can supply a `Runner`."""
