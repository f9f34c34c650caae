# Each target makes its own virtual environment. PYTHON chooses the interpreter.
PYTHON ?= python3
TAG := $(shell $(PYTHON) -c "import sys; print('%d.%d' % sys.version_info[:2] + getattr(sys, 'abiflags', ''))")
VENVS := .venvs/$(TAG)
# The extra that `make test` installs. `test-clients` leaves out the SDKs, and `test-core` most clients too.
# Their tests then skip.
TEST_EXTRA ?= test
# Many tests wait for a subprocess or a server, so there are more workers than cores. WORKERS=0 is for a debugger.
WORKERS ?= 3
PYTEST = -m pytest --numprocesses $(WORKERS) --dist worksteal
CLIENT_TESTS = tests/http/contract $(patsubst %,tests/http/test_%.py,signing sdks sdk_credentials)
OPERATIONS ?= 1500000

.PHONY: demo test test-valkey test-oldest-redis test-oldest-clients lint bench coverage soak soak-one stalls mutate clean
.PRECIOUS: $(VENVS)-%/ready

demo: $(VENVS)-demo/ready
	$(<D)/bin/python docs/examples/demo.py

test: $(VENVS)-$(TEST_EXTRA)/ready
	$(<D)/bin/python $(PYTEST) $(ARGS)

test-valkey: $(VENVS)-test/ready
	server=$$(bash .ci/valkey) && TASKQUEUE_REDIS_SERVER=$$server $(<D)/bin/python $(PYTEST) tests/redis $(ARGS)

# `make test` has the newest.
test-oldest-redis: $(VENVS)-test-oldest-redis/ready
	$(<D)/bin/python $(PYTEST) tests/redis $(ARGS)

test-oldest-clients: $(VENVS)-test-oldest-clients/ready
	$(<D)/bin/python $(PYTEST) $(CLIENT_TESTS) $(ARGS)

lint: $(VENVS)-lint/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check taskqueue tests docs/examples
	$(<D)/bin/mypy

bench: $(VENVS)-bench/ready
	$(<D)/bin/python -m tests.benchmarks $(ARGS)

coverage: $(VENVS)-test/ready
	$(<D)/bin/coverage erase
	$(<D)/bin/coverage run $(PYTEST) -q
	$(<D)/bin/coverage combine -q
	$(<D)/bin/coverage report --fail-under=95

# These two are seeded and use no real time, so one interpreter is enough for them.
soak: $(VENVS)-test/ready
	TASKQUEUE_SOAK=1 $(<D)/bin/python -m pytest -q tests/http/test_any_trouble.py tests/http/test_answers_fuzz.py \
		tests/streams/test_journal_fuzz.py tests/streams/test_stream_storm.py
	for python in $$(bash .ci/pythons); do $(MAKE) soak-one PYTHON=$$python || exit; done

soak-one: $(VENVS)-test-core/ready
	TASKQUEUE_SOAK=1 $(<D)/bin/python -m pytest -q tests/*/test_state_machine.py
	$(<D)/bin/python -m tests.soak.storm $(OPERATIONS)
	$(<D)/bin/python -m tests.soak.storm $$(($(OPERATIONS) / 5)) --uvloop

stalls: $(VENVS)-$(TEST_EXTRA)/ready
	$(<D)/bin/python $(PYTEST) -p tests.soak.stalls $(ARGS)

mutate: $(VENVS)-test-core/ready
	$(<D)/bin/python -m tests.soak.mutate $(ARGS)

clean:
	rm -rf .venvs build *.egg-info .coverage*

$(VENVS)-%/ready: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
