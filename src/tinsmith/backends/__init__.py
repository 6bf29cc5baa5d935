"""Trainers, one package for each engine. Each is imported only when selected."""
