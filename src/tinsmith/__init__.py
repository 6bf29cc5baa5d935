"""A self-hosted server for post-training language models through the Tinker SDK."""

from tinsmith.aliases import ALIASES

ALIASES.install()
