"""What all samplers that live in a separate inference server share. Nothing here knows a route, a field or a flag."""
