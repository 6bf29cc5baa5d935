"""The Tinker wire: a client's bytes become validated values, and results become bytes."""
