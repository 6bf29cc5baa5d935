"""What outlasts the server process: SQL records, checkpoint files and the journal."""
