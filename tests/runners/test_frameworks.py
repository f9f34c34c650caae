"""A wrapped function runs on its caller's thread, so it sees what frameworks keep there."""

import pytest

from tests.support.scripts import output_of


@pytest.mark.parametrize("queue", ["TaskQueue(2, retry=2)", "service_queue(down=KeyError)"])
def test_a_wrapped_write_and_its_retry_are_part_of_djangos_transaction(queue, tmp_path):
    pytest.importorskip("django")
    program = f"""
        import django.conf, django.db
        database = dict(ENGINE="django.db.backends.sqlite3", NAME={str(tmp_path / "db")!r})
        django.conf.settings.configure(DATABASES=dict(default=database))
        django.setup()
        errors = [KeyError()]

        def sql(text):
            with django.db.connection.cursor() as cursor:
                return cursor.execute(text).fetchall()

        with {queue} as queue:
            @queue.wrap
            def write():
                if errors:
                    raise errors.pop()
                sql("insert into rows values (1)")

            sql("create table rows (id int)")
            with django.db.transaction.atomic():
                write()
                print(len(sql("select * from rows")))
                django.db.transaction.set_rollback(True)
        print(len(sql("select * from rows")))
    """
    assert output_of(program) == ["1", "0"]


def test_a_wrapped_celery_task_sees_its_request():
    pytest.importorskip("celery")
    program = """
        import celery
        app = celery.Celery(broker="memory://", backend="cache+memory://")

        with TaskQueue(2) as queue:
            @app.task(bind=True)
            @queue.wrap
            def whose(self):
                return self.request.id

            print(whose.apply(task_id="order-7").get())
    """
    assert output_of(program) == ["order-7"]
