"""The places where an attempt can run: a pool thread, an event loop, an executor or the caller."""
