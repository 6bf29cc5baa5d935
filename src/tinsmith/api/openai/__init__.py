"""Routes that speak OpenAI's API, for the base model and for any checkpoint."""
