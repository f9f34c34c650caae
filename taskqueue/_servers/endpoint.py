"""What has become of the calls to one endpoint, which is a path whatever ids it has, or a task's function.

A failure alone does not show whether its call or the server is at fault, and to find out can take a whole
patience. That price should be paid once, and not for each of a job's bad calls. So an endpoint remembers the
*symptoms*, such as a 500, with which its calls have failed for good. What was served afterwards tells why.
"""

from collections.abc import Hashable

from .._time.clock import NEVER


class Endpoint:
    """Attributes:
    served_at: When the call that it served last had begun.
    is_working: Its latest call was served.
    is_repeatable: Whether each of its calls that failed could be retried. It is `None` until one has failed.
    lost_at: For each symptom: when a call first failed for good with it. That is forgotten once a
        retry gets past that symptom, as calls then fail by chance too.
    """

    def __init__(self) -> None:
        self.served_at = -NEVER
        self.is_working = False
        self.is_repeatable: bool | None = None
        self.lost_at: dict[Hashable, float] = {}

    def has_bad_items(self, symptom: Hashable) -> bool:
        """Whether it has served other calls since one failed for good in this way."""
        return self.lost_at.get(symptom, NEVER) <= self.served_at

    def is_broken(self, symptom: Hashable, server_served_at: float) -> bool:
        """Whether only other endpoints have. One that has ever worked may just be having an outage."""
        return self.served_at == -NEVER and self.lost_at.get(symptom, NEVER) <= server_served_at
