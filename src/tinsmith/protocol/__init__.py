"""What crosses a process boundary: the Tinker wire, and the messages between engine and worker."""
