"""Small tools that know nothing of queues."""
