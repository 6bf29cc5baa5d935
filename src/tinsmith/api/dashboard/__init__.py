"""The dashboard: static files that call the same routes as any other client."""
