"""Runtime: futures, threads and event loops. Runs what it is handed and decides nothing."""
