"""Who starts, and when. There are no locks or threads here, and the time is always passed in."""
