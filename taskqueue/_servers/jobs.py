"""Telling the two kinds of job apart that a queue with servers has: requests, and everything else."""

from .._scheduling.job import Job


def a_request() -> str:
    """Stands for a request's function, and names it in messages."""
    return "a request"


def is_request(job: Job) -> bool:
    return job.fn is a_request


def is_under_given_cap(request: Job) -> bool:
    """Whether the user has chosen a number for any cap that it counts against."""
    return any(gate.has_given_cap for gate in request.gates)
