package main

import "time"

// A scenario is a piece of work, described once for every system.
type scenario struct {
	name  string
	peers []string // the libraries that can do it too
	rows  []row

	// repeated is set where a run is short and noisy, so that each round has three.
	repeated bool
	// whole is set where the rate changes along the way, so that the cap spares pgwork and the tuned peers.
	whole bool

	measure   step
	settings  []string // for the database
	setup     setup
	before    step    // runs before the backlog is loaded
	backlog   []batch // is there when the workers start
	stream    batch   // is enqueued under the clock
	processes int
	roundTrip time.Duration // added between the workers and the database
	strays    int           // how many decoys may run
}

// turns is how many trials a round has for each system.
func (s scenario) turns() int {
	if s.repeated {
		return 3
	}
	return 1
}

// A row is a line of the report. Its target is a least ratio, to the best peer or to pgwork's own
// figure in another scenario, or else a bound on the figure itself.
type row struct {
	title  string
	metric metric
	ratio  float64
	own    figureKey
	bound  float64
}

var (
	both         = []string{"river", "graphile"}
	riverOnly    = []string{"river"}
	graphileOnly = []string{"graphile"}

	drain, produce, pickUp step = (*trial).drain, (*trial).produce, (*trial).pickUp

	plainRate = figureKey{"drain", worked}
	slowFlush = []string{"commit_delay = 2000", "commit_siblings = 0"}
	tracked   = []string{"pg_stat_statements.track = 'all'"}
)

func jobs(n int) []batch { return []batch{{Count: n}} }

// leads asks that pgwork work at least as fast as its peers.
func leads(title string) []row { return []row{{title: title, metric: worked, ratio: 1}} }

var scenarios = []scenario{
	// Draining.
	{name: "drain", peers: both, repeated: true, measure: drain, backlog: jobs(300_000), rows: []row{
		{title: "drain 300,000 no-op jobs", metric: worked, ratio: 4},
		{title: "WAL written to enqueue and work them", metric: walBytes, ratio: 2},
	}},
	{name: "snapshot", peers: both, whole: true, measure: drain, before: (*trial).openSnapshot, backlog: jobs(1_000_000), rows: []row{
		{title: "drain 1,000,000 under an old snapshot", metric: worked, ratio: 8},
		{title: "a worker's peak memory on that backlog of 1,000,000", metric: peakMemory, bound: 100},
	}},
	{name: "behind-future", peers: both, measure: drain,
		backlog: []batch{{Count: 500_000, Decoy: true, Delay: 24 * time.Hour}, {Count: 200_000, Priority: 1}},
		rows:    []row{{title: "drain behind 500,000 future jobs of better priority", metric: worked, ratio: 6}}},
	{name: "behind-other", peers: both, measure: drain, setup: setup{Mixed: true},
		backlog: []batch{{Count: 500_000, Decoy: true, Other: true}, {Count: 200_000}},
		rows:    []row{{title: "drain behind 500,000 jobs of another task", metric: worked, ratio: 20}}},
	{name: "huge", measure: drain, backlog: jobs(10_000_000), rows: []row{
		{title: "drain from a backlog of 10,000,000", metric: worked, ratio: 0.8, own: plainRate},
		{title: "a worker's peak memory on that backlog of 10,000,000", metric: peakMemory, bound: 100},
	}},

	// Enqueueing.
	{name: "enqueue-bulk", peers: both, repeated: true, measure: produce, stream: batch{Count: 300_000},
		rows: []row{{title: "enqueue 300,000 in bulk", metric: enqueued, ratio: 2}}},
	{name: "enqueue-keyed", peers: graphileOnly, repeated: true, measure: produce, stream: batch{Count: 100_000, Keyed: true},
		rows: []row{{title: "enqueue 100,000 keyed jobs in bulk", metric: enqueued, ratio: 2}}},
	{name: "enqueue-single", peers: both, repeated: true, measure: produce, stream: batch{Count: 25_000, Clients: 32},
		rows: []row{{title: "one enqueue a transaction, 32 clients", metric: enqueued, ratio: 2}}},
	{name: "enqueue-in-tx", peers: both, measure: produce, stream: batch{Count: 15_000, Clients: 32, InTx: true},
		rows: []row{{title: "one enqueue between BEGIN and COMMIT, 32 clients", metric: enqueued, ratio: 1}}},
	{name: "flush-no-notify", measure: produce, stream: batch{Count: 20_000, Clients: 32},
		settings: append([]string{"pgwork.notify = off"}, slowFlush...),
		rows:     []row{{title: "32 clients, a 2 ms flush, NOTIFY off", metric: enqueued}}},
	{name: "flush", measure: produce, stream: batch{Count: 20_000, Clients: 32}, settings: slowFlush,
		rows: []row{{title: "32 clients, a 2 ms flush", metric: enqueued, ratio: 0.8, own: figureKey{"flush-no-notify", enqueued}}}},
	{name: "trigger", peers: graphileOnly, measure: (*trial).produceByTrigger, stream: batch{Count: 100_000},
		rows: []row{{title: "add_job from a trigger on 100,000 rows", metric: enqueued, ratio: 1}}},

	// Waiting.
	{name: "pickup", peers: both, repeated: true, measure: pickUp, setup: setup{Quiet: true}, stream: batch{Count: 200, Clients: 1, Rate: 47}, rows: []row{
		{title: "enqueue to start on an idle worker, median", metric: medianWait, ratio: 1.2},
		{title: "enqueue to start on an idle worker, 99th percentile", metric: tailWait, ratio: 1},
	}},
	{name: "steady", peers: both, measure: pickUp, stream: batch{Count: 3000, Clients: 16, Rate: 1000}, rows: []row{
		{title: "enqueue to start at 1,000 jobs/s, median", metric: medianWait, ratio: 1},
		{title: "enqueue to start at 1,000 jobs/s, 99th percentile", metric: tailWait, ratio: 1},
	}},
	{name: "idle", peers: both, measure: (*trial).idle, setup: setup{Quiet: true}, settings: tracked, rows: []row{
		{title: "an idle worker's statements", metric: idleCalls, bound: 5},
	}},

	// Lanes, groups and limits.
	{name: "lanes", peers: graphileOnly, whole: true, measure: drain, backlog: []batch{{Count: 50_000, Lanes: 1000}},
		rows: []row{{title: "50,000 jobs over 1,000 lanes", metric: worked, ratio: 10}}},
	{name: "behind-lanes", peers: graphileOnly, measure: drain, before: (*trial).blockLanes,
		backlog: []batch{{Count: 100_000, Decoy: true, Lanes: blockedLanes}, {Count: 200_000}},
		rows:    []row{{title: "drain behind 100,000 jobs in blocked lanes", metric: worked, ratio: 6}}},
	{name: "groups", measure: drain, backlog: []batch{{Count: 300_000, Group: "tenant:", Groups: 10_000}},
		rows: []row{{title: "300,000 jobs over 10,000 groups", metric: worked, ratio: 0.5, own: plainRate}}},
	{name: "flood", measure: pickUp, setup: setup{Sleep: time.Millisecond},
		backlog: []batch{{Count: 1_000_000, Group: "flood"}},
		stream:  batch{Count: 20, Clients: 1, Rate: 9, Group: "tenant:", Groups: 20},
		rows:    []row{{title: "longest wait behind another tenant's 1,000,000 jobs", metric: longestWait, bound: 100}}},
	{name: "behind-limit", measure: drain, before: holdGroup("held"), strays: 1,
		backlog: []batch{{Count: 1_000_000, Decoy: true, Group: "held"}, {Count: 300_000}},
		rows:    []row{{title: "drain behind 1,000,000 jobs that a limit holds", metric: worked, ratio: 0.8, own: plainRate}}},
	{name: "behind-held", measure: drain, before: holdGroups(100_000), backlog: jobs(300_000),
		rows: []row{{title: "drain beside 100,000 held groups", metric: worked, ratio: 0.9, own: plainRate}}},
	{name: "held-pickup", measure: pickUp, before: holdGroups(100_000), setup: setup{Quiet: true},
		stream: batch{Count: 20, Clients: 1, Rate: 9, Group: "tenant:", Groups: 20},
		rows:   []row{{title: "longest wait beside 100,000 held groups", metric: longestWait, bound: 100}}},
	{name: "drain-1000", measure: drain, setup: setup{Concurrency: 1000}, backlog: jobs(300_000),
		rows: []row{{title: "drain at a concurrency of 1,000", metric: worked}}},
	{name: "tenants", measure: drain, before: limitTenants(5), setup: setup{Concurrency: 1000},
		backlog: []batch{{Count: 300_000, Group: "tenant:", Groups: 10_000}},
		rows:    []row{{title: "10,000 tenants that may each run 5 at once", metric: worked, ratio: 0.5, own: figureKey{"drain-1000", worked}}}},
	{name: "tenants-roomy", measure: drain, before: limitTenants(100), setup: setup{Concurrency: 1000},
		backlog: []batch{{Count: 300_000, Group: "tenant:", Groups: 10_000}},
		rows:    []row{{title: "10,000 tenants under a limit that never binds", metric: worked, ratio: 0.5, own: figureKey{"drain-1000", worked}}}},
	{name: "rate-limit", measure: drain, before: limitRate, backlog: []batch{{Count: limitedJobs, Stamp: true}}, rows: []row{
		{title: "share used of a limit of 1,000 a second", metric: rateUsed, bound: 95},
		{title: "most starts in any 950 ms, as a share of it", metric: ratePeak, bound: 100},
	}},

	// Workflows and schedules.
	{name: "fan-in", measure: drain, before: fanIn(100_000),
		rows: []row{{title: "100,000 parents and one child", metric: worked, ratio: 0.5, own: plainRate}}},
	{name: "fan-in-large", measure: drain, before: fanIn(1_000_000),
		rows: []row{{title: "1,000,000 parents and one child", metric: worked, ratio: 0.8, own: figureKey{"fan-in", worked}}}},
	{name: "chain", measure: drain, before: chain(1000),
		rows: []row{{title: "each link of a chain of 1,000", metric: eachJob, ratio: 0.5, own: figureKey{"pickup", medianWait}}}},
	{name: "schedules-few", measure: (*trial).idle, before: setSchedules("distant", 10, inHalfAYear), settings: tracked,
		rows: []row{{title: "an idle worker's reads with 10 schedules", metric: idleBuffers}}},
	{name: "schedules", measure: (*trial).idleThenTick, before: setSchedules("distant", 100_000, inHalfAYear), settings: tracked, rows: []row{
		{title: "an idle worker's reads with 100,000 schedules", metric: idleBuffers, ratio: 0.5, own: figureKey{"schedules-few", idleBuffers}},
		{title: "longest from a tick to its job's start among them", metric: longestWait, bound: 1000},
	}},

	// Production. Where handlers take time, every system gets the same concurrency.
	{name: "handler-1ms", peers: both, measure: drain, backlog: jobs(50_000),
		setup: setup{Sleep: time.Millisecond, Concurrency: 100}, rows: leads("1 ms handlers, 100 at once")},
	{name: "handler-100ms", peers: both, measure: drain, backlog: jobs(2000),
		setup: setup{Sleep: 100 * time.Millisecond, Concurrency: 100}, rows: leads("100 ms handlers, 100 at once")},
	{name: "handler-mixed", peers: both, measure: drain, backlog: jobs(50_000),
		setup: setup{Sleep: 100 * time.Millisecond, SleepEvery: 100, Concurrency: 100}, rows: leads("one handler in 100 takes 100 ms, 100 at once")},
	{name: "payload-2k", peers: both, measure: drain, backlog: []batch{{Count: 40_000, Bytes: 2000}},
		rows: append(leads("2 KB payloads, drain"), row{title: "2 KB payloads, bulk enqueue", metric: enqueued, ratio: 1})},
	{name: "payload-100k", peers: both, measure: drain, backlog: []batch{{Count: 1500, Bytes: 100_000}},
		rows: append(leads("100 KB payloads, drain"), row{title: "100 KB payloads, bulk enqueue", metric: enqueued, ratio: 1})},
	{name: "tasks", peers: both, measure: drain, backlog: jobs(100_000), setup: setup{Tasks: 200}, rows: leads("200 tasks on one worker")},
	{name: "priorities", peers: graphileOnly, measure: drain, backlog: []batch{{Count: 100_000, Priorities: 1000}}, rows: leads("1,000 priorities")},
	{name: "processes", peers: both, measure: drain, backlog: jobs(200_000), processes: 32, setup: setup{Pool: 10}, rows: leads("32 worker processes")},
	{name: "failing", peers: both, measure: drain, backlog: jobs(100_000), setup: setup{FailEvery: 10}, rows: leads("a tenth of the jobs fail")},
	{name: "due", peers: both, measure: drain, backlog: []batch{{Count: 1_000_000, Delay: time.Second}}, rows: leads("1,000,000 delayed jobs due at once")},
	{name: "complete", peers: riverOnly, measure: drain, backlog: jobs(15_000),
		setup: setup{Complete: true, Concurrency: 24}, rows: leads("completed in the handler's transaction, 24 at once")},
	{name: "keep", peers: riverOnly, measure: drain, backlog: jobs(100_000), setup: setup{Keep: true}, rows: leads("succeeded jobs are kept")},
	{name: "telemetry", peers: riverOnly, measure: drain, backlog: jobs(100_000), setup: setup{Telemetry: true}, rows: leads("every job traced and measured")},
	{name: "network", peers: both, measure: drain, backlog: jobs(100_000), roundTrip: 2 * time.Millisecond, rows: leads("2 ms added to each round trip")},
	{name: "pgbouncer", peers: both, measure: drain, backlog: jobs(100_000), setup: setup{Pooler: true}, rows: leads("through PgBouncer")},
}
