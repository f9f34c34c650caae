"""One thin file for each client that can be attached. Each is imported only when it is needed."""
