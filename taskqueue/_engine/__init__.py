"""Joins the scheduler, which only decides, to the lock, the clock, the runners and the futures."""
