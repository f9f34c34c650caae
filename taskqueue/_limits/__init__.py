"""Rates and caps. There are no locks or threads here, and the time is always passed in."""
