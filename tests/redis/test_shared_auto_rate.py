"""The contract of a shared automatic rate on Redis, and what needs real servers."""

from urllib.request import ProxyHandler, build_opener

from taskqueue import http_queue
from tests.shared.test_auto_rate import *  # noqa: F403
from tests.shared.test_auto_rate import finish, speed_up
from tests.support.nginx import nginx


def test_the_rate_outlasts_a_restart(server, shared, make_queue):
    queue = make_queue(rate=shared("auto"))
    speed_up(queue)
    server.kill()
    server.start()
    finish(queue, 2)
    assert queue.stats().rate > 25


def test_nothing_is_lost_against_nginx(shared):
    def get():
        with build_opener(ProxyHandler({})).open(url) as response:
            return response.status

    with (
        nginx(rate=50, burst=5) as url,
        http_queue(rate=shared("auto")) as a,
        http_queue(rate=shared("auto")) as b,
    ):
        tasks = [queue.add(get) for _ in range(40) for queue in (a, b)]
    assert [task.result() for task in tasks] == [200] * 80
