package main

// A system is a library at its defaults or tuned, or another revision of pgwork.
type system struct {
	name    string
	library string
	tuned   bool
	program string // the agent of a revision
}

func (s system) isPgwork() bool   { return s.library == "pgwork" }
func (s system) isRevision() bool { return s.program != "" }

// ours is the system under test. The others listed here are its peers.
const ours = "pgwork"

var systems = []system{
	{name: ours, library: "pgwork"},
	{name: "river-tuned", library: "river", tuned: true},
	{name: "graphile-tuned", library: "graphile", tuned: true},
	{name: "river-default", library: "river"},
	{name: "graphile-default", library: "graphile"},
}

// librarySQL is what the benchmark asks of each library's schema, never while a clock runs.
var librarySQL = map[string]struct {
	census string // counts unfinished jobs and dead ones
	addJob string
}{
	"pgwork": {
		census: `select count(*) filter (where state not in ('succeeded', 'dead')), count(*) filter (where state = 'dead')
			from pgwork.jobs`,
		addJob: "pgwork.add_job",
	},
	"river": {
		census: `select count(*) filter (where state not in ('completed', 'discarded')), count(*) filter (where state = 'discarded')
			from river_job`,
	},
	"graphile": {
		census: `select count(*) filter (where last_error is null), count(*) filter (where last_error is not null)
			from graphile_worker._private_jobs`,
		addJob: "graphile_worker.add_job",
	},
}
