"""The file in which a stream keeps its results, so that a second run skips what the first one did."""
