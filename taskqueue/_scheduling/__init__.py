"""The executor's decisions: which job starts when, and what becomes of it.

Nothing here takes a lock, starts a thread or reads a clock. The engine calls it under the queue's lock, and
tells it the time. Begin with `scheduler.py`.
"""
