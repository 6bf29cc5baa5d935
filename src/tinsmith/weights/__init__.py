"""How a model's weights are found, stored and exported. NumPy only: the server and every backend share it."""
