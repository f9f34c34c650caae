"""Reaching the server: settings, passwords, outages and failovers."""

import asyncio
import pickle
import re
import signal
import traceback

import pytest

from taskqueue import KeyLimits
from tests.shared.helpers import Gauge
from tests.support.programs import free_port
from tests.support.redis_server import RedisServer, wait_until, watched_by_sentinel
from tests.support.scripts import ROOT, run_script
from tests.support.tasks import PATIENCE

redis = pytest.importorskip("redis")
from taskqueue.redis import SharedConcurrency, SharedRate, SharedRateError, _server  # noqa: E402

SECRET = "hunter2"


def limits_on(where, rate="100/s"):
    return {
        "concurrency": SharedConcurrency(2, redis=where, name="api"),
        "rate": SharedRate(rate, redis=where, name="api"),
    }


def test_a_sentinel_client_leads_to_the_master_through_a_failover(make_queue):
    with watched_by_sentinel() as (sentinel, master, replica):
        client, gauge = sentinel.master_for("main"), Gauge()
        queues = [make_queue(**limits_on(client)) for _ in range(2)]
        tasks = [queue.add(gauge, 0.02) for queue in queues for _ in range(30)]
        tasks[4].result(PATIENCE)
        assert master.client().exists("taskqueue:v1:api", "taskqueue:tasks:v1:api") == 2
        master.kill()
        tasks += [queue.add(gauge) for queue in queues]
        assert [task.result(PATIENCE) for task in tasks] == [None] * 62 and gauge.most <= 2
        assert replica.client().role()[0] == b"master"
        with pytest.raises(ValueError, match="master_for"):
            limits_on(sentinel.slave_for("main"))


@pytest.mark.parametrize("limit", ["rate", "concurrency"])
@pytest.mark.parametrize(
    ("begin", "end"),
    [
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        ("REPLICAOF 127.0.0.1 {port}", "REPLICAOF NO ONE"),
    ],
    ids=["NOREPLICAS", "OOM", "READONLY"],
)
def test_a_server_that_cannot_write_is_waited_for(server, make_queue, outage, limit, begin, end):
    server.client().execute_command(*begin.format(port=server.port).split())
    task = make_queue(**{limit: limits_on(server.url)[limit]}).add(int)
    assert outage.wait(PATIENCE) and not task.done()
    server.client().execute_command(*end.split())
    assert task.result(PATIENCE) == 0


@pytest.mark.parametrize("rate", ["100/s", "auto"])
def test_the_acl_in_the_manual_is_enough(server, make_queue, rate):
    (command,) = re.findall(r"^ACL SETUSER .*?(?=^```)", (ROOT / "docs/scaling.md").read_text(), re.M | re.S)
    server.client().execute_command(*command.split())
    url = f"redis://taskqueue:PASSWORD@127.0.0.1:{server.port}/1"
    queues, gauge = [make_queue(**limits_on(url, rate)) for _ in range(2)], Gauge()
    for task in [queue.add(gauge, 0.05) for queue in queues for _ in range(3)]:
        task.result(PATIENCE)
    # redis-py also tries CLIENT commands, and does without them.
    refused = [entry["object"] for entry in server.client(decode_responses=True).acl_log()]
    assert [name for name in refused if not name.startswith("client")] == []


def test_a_command_that_the_acl_forbids_is_a_clear_error(server, make_queue):
    server.client().execute_command("ACL", "SETUSER", "default", "-subscribe")
    queue = make_queue(limits_on(server.url)["concurrency"])
    queue.add(int)
    wait_until(lambda: queue.stats().state == "failed")
    with pytest.raises(SharedRateError, match="subscribe"):
        queue.add(int).result()


def test_the_users_client_keeps_its_settings_and_stays_open(server, make_queue):
    client = server.client(db=3, client_name="mine", decode_responses=True, protocol=3)
    with client.client() as own:  # It keeps one connection of the pool to itself.
        own_id = own.client_id()
        with make_queue(**limits_on(client)) as queue:
            connections = queue.add(server.client().client_list).result(PATIENCE)
        assert own.client_id() == own_id and client.exists("taskqueue:v1:api")
    assert {(it["name"], it["db"]) for it in connections if it["cmd"] == "evalsha"} == {("mine", "3")}


def test_the_connections_for_a_url_end_with_the_queue(server, make_queue):
    with make_queue(**limits_on(server.url)) as queue:
        queue.add(int).result()
    observer = server.client()
    wait_until(lambda: len(observer.client_list()) == 1)


@pytest.mark.parametrize("as_client", [False, True])
def test_a_server_that_hangs_is_logged_and_blocks_no_loop(server, make_queue, outage, as_client):
    async def main():
        await queue.add_async(int)
        server.process.send_signal(signal.SIGSTOP)
        future = queue.add_async(str, "after")
        assert await asyncio.to_thread(outage.wait, PATIENCE) and queue.size == 1
        server.process.send_signal(signal.SIGCONT)
        return await future

    queue = make_queue(**limits_on(server.client(socket_timeout=None) if as_client else server.url))
    assert asyncio.run(main()) == "after"


def test_exit_does_not_wait_for_an_unreachable_server(server):
    server.kill()
    done = run_script(f"""
        from taskqueue.redis import SharedRate
        url = "redis://:{SECRET}@127.0.0.1:{server.port}"
        queue = TaskQueue(rate=SharedRate("5/s", redis=url, name="api"))
        queue.add(print, "never")
    """)
    assert (done.returncode, done.stdout) == (0, "")
    assert "1 task(s) dropped" in done.stderr and SECRET not in done.stderr


def test_a_wrong_password_is_a_clear_error_that_does_not_show_it(make_queue, caplog):
    with RedisServer("--requirepass", "p@ss/word") as server:
        for password in (f":{SECRET}@", ""):
            rate = SharedRate("5/s", redis=f"redis://{password}127.0.0.1:{server.port}", name="api")
            queue = make_queue(rate=rate)
            error = queue.add(int).exception(PATIENCE)
            assert isinstance(error, SharedRateError) and "password" in str(error)
            assert queue.stats().state == "failed"
            assert SECRET not in repr(rate) + caplog.text + "".join(traceback.format_exception(error))
        rate = SharedRate("5/s", redis=f"REDIS://:p%40ss%2Fword@127.0.0.1:{server.port}", name="api")
        assert make_queue(rate=pickle.loads(pickle.dumps(rate))).add(int).result() == 0


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:1",
        f"http://:{SECRET}@127.0.0.1",
        f"redis://:{SECRET}@127.0.0.1:port",
        f"redis://:{SECRET}/x@127.0.0.1",
        f"redis://:1#{SECRET}@127.0.0.1",
        f"redis://:{SECRET}@127.0.0.1/zero",
        f"redis://:{SECRET}@127.0.0.1?colour=red",
    ],
)
def test_a_malformed_url_is_refused_at_once(url):
    with pytest.raises(ValueError, match="redis must be a URL") as raised:
        SharedRate("5/s", redis=url, name="api")
    assert SECRET not in str(raised.value) and raised.value.__context__ is None


def test_a_url_may_have_spaces_around_it(server, make_queue):
    assert make_queue(**limits_on(f" {server.url}\n")).add(int).result(PATIENCE) == 0


def test_a_cluster_is_waited_for_while_it_is_down_and_its_slots_are_explained(make_queue, logged):
    def rates(*names):
        return [SharedRate("100/s", redis=server.url, name=name) for name in names]

    with RedisServer("--cluster-enabled", "yes", "--cluster-port", str(free_port())) as server:
        task = make_queue(rate=rates("{api}-calls", "{api}-tokens")).add(int)
        wait_until(lambda: any(f":{server.port}/0 is unreachable" in message for message in logged()))
        assert not task.done()  # No slot is served yet, so the server says CLUSTERDOWN.
        server.client().execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        assert task.result(PATIENCE) == 0
        with pytest.raises(SharedRateError, match="different cluster slots"):
            make_queue(rate=rates("calls", "tokens")).add(int).result(PATIENCE)


def test_every_key_says_that_it_was_cut_off(server, cap, make_queue, outage, monkeypatch):
    """Or after a long outage, it would take the slots of processes that have yet to call again."""

    def run(connection, script, keys, ask):
        answer = original(connection, script, keys, ask)
        first_calls.setdefault(keys[0], ask["was_cut_off"])
        return answer

    first_calls = {}
    original = _server._Connection.run
    monkeypatch.setattr(_server._Connection, "run", run)
    server.kill()
    queue = make_queue(per_key=KeyLimits(cap(1)))
    queue.pause()
    tasks = [queue.options(key=key).add(int) for key in "abc"]
    queue.resume()
    assert outage.wait(PATIENCE)
    server.start()
    assert [task.result(PATIENCE) for task in tasks] == [0] * 3
    assert list(first_calls.values()) == [True] * 3
