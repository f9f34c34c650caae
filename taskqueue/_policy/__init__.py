"""Policy: order, rates and retries. No locks, no threads, and the time is always passed in."""
