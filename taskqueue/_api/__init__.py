"""What a user holds: the queue and its settings, the ways to add work, a task and a `slot()` block."""
