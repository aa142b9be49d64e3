// Package bounds holds the limits and defaults that the library, the command line and the importer
// share. The schema enforces the same numbers for callers that use SQL.
package bounds

const (
	// MaxNameBytes limits a key and the name of a task, lane, group, schedule or step.
	MaxNameBytes = 512
	// MaxPayloadBytes limits a payload or a result, as JSON.
	MaxPayloadBytes = 16 << 20
	// MaxErrorBytes is how much of an error's text is stored. The rest is cut off.
	MaxErrorBytes = 8 << 10
	// MaxMetaBytes limits the keys and values of a job's metadata, taken together.
	MaxMetaBytes = 64 << 10
	// MaxParents limits how many jobs one job may wait for.
	MaxParents = 1_000_000
	// MaxCallBytes keeps one call that enqueues well within the 1 GB that PostgreSQL takes in a statement.
	MaxCallBytes = 256 << 20
	// MaxCallJobs limits how many jobs one call may enqueue.
	MaxCallJobs = 1_000_000

	// DefaultMaxAttempts is how many failures make a job dead, unless it or its task says otherwise.
	DefaultMaxAttempts = 25
)
