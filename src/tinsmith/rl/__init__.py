"""`tinsmith train`, written as a client of the server: it trains and samples through the public SDK alone."""
