"""The torch decoder and its adapters, which the trainer and the built-in sampler share."""
