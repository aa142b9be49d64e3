# ARGS goes to the program or to go test: make bench ARGS='-run drain'.
# scripts/need installs what a target lacks, or prints the command that does.

TOOLS := $(shell scripts/need --dir)
export PATH := $(TOOLS)/node/bin:$(PATH)

MODULES := . $(patsubst %/go.mod,%,$(wildcard */go.mod test/*/go.mod internal/pgtest/*/go.mod))
VERSIONS := 14 18

NEEDS_outbox := redis-server
NEEDS_onedb := pgvector
NEEDS_shards := postgresql

# Keeps make from expanding the $ in a regular expression.
override ARGS := $(value ARGS)

.PHONY: demo dashboard test test-versions test-install torture lint bench server test-programs

demo: example-quickstart

dashboard: example-dashboard

example-%: server
	@scripts/need $(NEEDS_$*)
	go -C examples run ./$* $(ARGS)

test: test-programs bench/graphile/node_modules
	for module in $(MODULES); do go -C $$module test -race $(ARGS) ./... || exit; done

test-versions: test-programs
	@scripts/need $(VERSIONS:%=postgresql-%)
	for version in $(VERSIONS); do \
		for module in $(filter-out bench,$(MODULES)); do \
			DATABASE_URL= PGWORK_PG_BIN=$(TOOLS)/postgresql-$$version/bin go -C $$module test -race $(ARGS) ./... || exit; \
		done; \
	done

test-install: server
	go test -tags install -count 1 -run TestInstall $(ARGS) ./test

torture:
	@scripts/need postgresql pgbouncer
	go run ./test/torture/cmd/torture $(ARGS)

bench: bench/graphile/node_modules
	@scripts/need postgresql pgbouncer node
	go -C bench run . $(ARGS)

bench/graphile/node_modules: bench/graphile/package-lock.json
	@scripts/need node
	cd bench/graphile && npm ci --no-audit --no-fund --ignore-scripts
	@touch $@

lint:
	@scripts/need golangci-lint
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "gofmt would change: $$unformatted"; exit 1; }
	for module in $(MODULES); do \
		(cd $$module && go vet ./... && $(TOOLS)/golangci-lint/bin/golangci-lint run) || exit; \
	done

server:
	@scripts/need server

test-programs:
	@scripts/need postgresql pgvector pgbouncer redis-server chromium node
