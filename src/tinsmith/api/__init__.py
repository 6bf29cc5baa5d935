"""The HTTP layer: it authenticates callers, parses requests and writes responses. The engine holds all state."""
