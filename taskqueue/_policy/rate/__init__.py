"""Rates. A `Limit` is a frozen setting; its `Meter` keeps one queue's count against it."""
