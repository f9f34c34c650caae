"""What a queue adds when its tasks call servers: found limits, waits, holds, probes and patience.

`server.py` is the heart of it. A `Server` knows calls, and nothing of tasks, threads or HTTP. It is told what
happened and what time it is, and says when a call may go and whether a failed one is tried again.

`scheduler.py` joins that to the executor, by putting a gate in front of each server.
"""
