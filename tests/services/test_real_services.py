"""`service_queue` against a real database and a real mail server."""

import smtplib
import threading
from collections import Counter

import pytest

from taskqueue import service_queue
from tests.support.postgres import Postgres
from tests.support.programs import free_port
from tests.support.redis_server import wait_until

BATCHES = 600
ROWS = 5


def test_batches_outlast_few_connections_and_a_restart():
    psycopg = pytest.importorskip("psycopg")
    halfway = threading.Event()
    # The server is stopped between commits. If a commit were cut, no client could know whether it counted.
    committing = threading.Lock()

    def insert(batch):
        with database.connect() as connection:
            for row in range(ROWS):
                connection.execute("insert into rows values (%s)", [batch * ROWS + row])
            connection.execute("select pg_sleep(0.05)")
            with committing:
                connection.commit()
        if batch == BATCHES // 2:
            halfway.set()

    def is_full(error):
        return "too many clients" in str(error)

    with Postgres(connections=4) as database:
        with database.connect() as connection:
            connection.execute("create table rows (id int)")
        with service_queue(throttled=is_full, down=psycopg.OperationalError) as queue:
            tasks = [queue.add(insert, batch) for batch in range(BATCHES)]
            assert halfway.wait(100)
            with committing:
                database.stop()
            wait_until(lambda: queue.stats().limited_by == "outage", 30)
            database.start()
        assert [task.exception() for task in tasks] == [None] * BATCHES
        assert queue.stats().throttled > 0
        with database.connect() as connection:
            stored = [row for (row,) in connection.execute("select id from rows order by id")]
    assert stored == list(range(BATCHES * ROWS))


class Mailbox:
    """Says 451 to six deliveries in a row and to a few later ones, and knows no user called nobody."""

    def __init__(self):
        self.offers = 0
        self.delivered = Counter()

    async def handle_DATA(self, server, session, envelope):
        (address,) = envelope.rcpt_tos
        self.offers += 1
        if address.startswith("nobody"):
            return "550 No such user"
        if 20 < self.offers < 27 or self.offers % 25 == 0:
            return "451 Try again later"
        self.delivered[address] += 1
        return "250 OK"


def test_each_mail_arrives_once_although_the_server_says_451():
    mailbox = Mailbox()
    port = free_port()
    server = pytest.importorskip("aiosmtpd.controller").Controller(
        mailbox, "127.0.0.1", port, server_hostname="mail.test"
    )
    addresses = [f"user{number}@mail.test" for number in range(100)]

    def send(address):
        with smtplib.SMTP("127.0.0.1", port, local_hostname="client.test") as smtp:
            smtp.sendmail("us@mail.test", [address], "Subject: Hello\r\n\r\nHello")

    server.start()
    try:
        with service_queue(throttled=lambda error: getattr(error, "smtp_code", None) == 451) as queue:
            tasks = [queue.add(send, address) for address in addresses]
            unknown = queue.add(send, "nobody@mail.test")
    finally:
        server.stop()
    assert [task.exception() for task in tasks] == [None] * 100
    assert mailbox.delivered == Counter(addresses)
    assert (unknown.exception().smtp_code, unknown.attempts) == (550, 1)
    assert queue.stats().throttled >= 6


def test_a_row_that_breaks_a_constraint_fails_alone():
    psycopg = pytest.importorskip("psycopg")

    def insert(rows):
        with database.connect() as connection, connection.cursor() as cursor:
            cursor.executemany("insert into rows values (%s)", [[row] for row in rows])

    with Postgres(connections=4) as database:
        with database.connect() as connection:
            connection.execute("create table rows (id int check (id % 1000 <> 7))")
        with service_queue(throttled=lambda error: "too many clients" in str(error)) as queue:
            stream = queue.stream(insert, range(10_000), batch=500, split_on=psycopg.IntegrityError)
            failed = sorted(row for row, task in stream if task.exception())
        with database.connect() as connection:
            stored = [row for (row,) in connection.execute("select id from rows order by id")]
    assert failed == list(range(7, 10_000, 1000))
    assert stored == [row for row in range(10_000) if row % 1000 != 7]
