"""The HTTP face: who is calling, what their bytes mean, and which status answers them. The engine holds all state."""
