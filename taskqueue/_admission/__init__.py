"""Who may start, and when: tasks and attached requests alike.

It decides with no locks, threads or loops, and is told the time. Begin with `admission.py`.
"""
