"""The life of a task, of a request and of the queue, around what `_admission` decides.

There are no locks or threads here, and the time is always passed in. Begin with `scheduler.py`.
"""
