"""Trainers, one package for each backend, which is imported only when selected. The modules beside them are shared."""
