"""Sample requests, the clients that send them, and the weights that they run on."""

from tinsmith.engine.sampling.service import SampleRequest

__all__ = ["SampleRequest"]
