"""Who may start, and when: tasks and attached requests alike.

There are no locks, threads or loops here, and the time is always passed in. Begin with `admission.py`.
"""
