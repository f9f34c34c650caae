"""Core: decides who starts, and when. Events in, decisions out; no locks, threads or I/O."""
