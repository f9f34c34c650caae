"""Shell: the public queue, and the one lock that joins the core to the runtime."""
