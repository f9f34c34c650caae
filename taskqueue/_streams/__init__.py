"""Running a function over many items: `map`, `stream` and `stream_async`."""
