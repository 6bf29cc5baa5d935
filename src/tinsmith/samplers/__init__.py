"""Samplers, which generate from immutable snapshots of weights."""
