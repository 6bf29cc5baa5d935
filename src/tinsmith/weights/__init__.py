"""What a model is and how its weights are named and stored. NumPy only: the server and every backend share it."""
