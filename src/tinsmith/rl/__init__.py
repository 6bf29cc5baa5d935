"""`tinsmith train`, written as a client of the server: nothing here reaches past the public SDK."""
