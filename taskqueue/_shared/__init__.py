"""Limits that processes share, whichever store keeps their counts."""
