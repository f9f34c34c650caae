"""Rates, caps and holds. There are no locks or threads here, and the time is always passed in."""
