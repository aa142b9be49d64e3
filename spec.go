package pgwork

import (
	"cmp"
	"encoding/json"
	"maps"
	"math"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pgwork/pgwork/internal/bounds"
	"github.com/pgwork/pgwork/internal/engine"
)

// Spec is a job to be enqueued, made by [Task.With]. It is a value: each method returns a changed
// copy. Parents and metadata add up, and otherwise the last call wins. What is wrong with a Spec is
// reported when it is enqueued.
type Spec struct {
	task    string
	payload string
	err     error    // from marshalling the payload
	options *options // nil for none; never changed once set
}

// options is read by requested_jobs in sql/enqueue.sql. Schedules store it, so its names are for good.
type options struct {
	At          time.Time         `json:"at,omitzero"`
	Delay       float64           `json:"delay,omitempty"`
	Priority    int               `json:"priority,omitempty"`
	MaxAttempts *int              `json:"max_attempts,omitempty"`
	Meta        map[string]string `json:"meta,omitempty"`
	Lane        *string           `json:"lane,omitempty"`
	Group       *string           `json:"group,omitempty"`
	Key         string            `json:"key,omitempty"`
	Mode        string            `json:"mode,omitempty"`
	For         *float64          `json:"for,omitempty"`
	Parents     map[int64]string  `json:"parents,omitempty"`
	Tick        time.Time         `json:"tick,omitzero"`
	NoRaise     bool              `json:"no_raise,omitempty"`

	// merged moves these into Meta and Parents.
	newMeta    *list[metaEntry]
	newParents *list[parentSet]
}

// A list is immutable, which lets the copies of a Spec share it. Copying a map or a slice in each call
// to [Spec.Meta] or [Spec.After] is quadratic: building and encoding a job then takes a fifth longer
// with 5 or 10 entries, and about 100 times as long with 10,000, which the limits allow.
type list[T any] struct {
	newest  T
	earlier *list[T]
}

type metaEntry struct{ key, value string }

type parentSet struct {
	kind string
	ids  []int64
}

// The kinds of parent.
const (
	mustSucceed = "after"
	mustFinish  = "after_finished"
)

// merged returns the options with all their metadata in Meta, and all their parents in Parents.
func (o options) merged() *options {
	if o.newMeta != nil {
		var entries []metaEntry
		for l := o.newMeta; l != nil; l = l.earlier {
			entries = append(entries, l.newest)
		}
		stored := o.Meta
		o.Meta = map[string]string{}
		maps.Copy(o.Meta, stored)
		for _, e := range slices.Backward(entries) {
			o.Meta[e.key] = e.value
		}
	}
	if o.newParents != nil {
		o.Parents = make(map[int64]string, len(o.newParents.newest.ids))
		for l := o.newParents; l != nil; l = l.earlier {
			for _, id := range l.newest.ids {
				if o.Parents[id] != mustSucceed {
					o.Parents[id] = l.newest.kind
				}
			}
		}
	}
	return &o
}

func (s Spec) with(change func(*options)) Spec {
	var o options
	if s.options != nil {
		o = *s.options
	}
	change(&o)
	s.options = &o
	return s
}

// Task returns the name of the job's task.
func (s Spec) Task() string { return s.task }

// At runs the job no earlier than t, on the database's clock. The zero time means now.
func (s Spec) At(t time.Time) Spec {
	if epoch := time.Unix(0, 0); !t.IsZero() && t.Before(epoch) {
		t = epoch
	}
	return s.with(func(o *options) { o.At, o.Delay = t.UTC(), 0 })
}

// Delay runs the job no earlier than d from when it is enqueued, on the database's clock.
func (s Spec) Delay(d time.Duration) Spec {
	return s.with(func(o *options) { o.At, o.Delay = time.Time{}, max(d, 0).Seconds() })
}

// Priority orders ready jobs: lower runs first. The default is 0, and the range is an int32's.
func (s Spec) Priority(p int) Spec { return s.with(func(o *options) { o.Priority = p }) }

// MaxAttempts overrides the task's. It is at least 1.
func (s Spec) MaxAttempts(n int) Spec { return s.with(func(o *options) { o.MaxAttempts = &n }) }

// Meta attaches a string to the job, for middleware and for finding it. All of them may take 64 KiB.
func (s Spec) Meta(key, value string) Spec {
	return s.with(func(o *options) { o.newMeta = &list[metaEntry]{metaEntry{key, value}, o.newMeta} })
}

func (s Spec) keyed(key, mode string, window *float64) Spec {
	return s.with(func(o *options) { o.Key, o.Mode, o.For = key, mode, window })
}

// Unique adds nothing while the task has an unfinished job with this key.
func (s Spec) Unique(key string) Spec { return s.keyed(key, "unique", nil) }

// UniqueFor is like [Spec.Unique], and also adds nothing within d of the first job, whatever became
// of it: an idempotency key.
func (s Spec) UniqueFor(key string, d time.Duration) Spec {
	return s.keyed(key, "unique", new(d.Seconds()))
}

// Debounce replaces the task's waiting job with this key, run time and attempts too. If that job is
// running, one successor waits for it to end, and takes over if it fails.
func (s Spec) Debounce(key string) Spec { return s.keyed(key, "debounce", nil) }

// Throttle is like [Spec.Debounce], but keeps the waiting job's run time, unless that is a retry's.
func (s Spec) Throttle(key string) Spec { return s.keyed(key, "throttle", nil) }

// Lane runs the job in line with all others of this name, whatever their task: one at a time, in
// the order enqueued. A job for later, or with parents, joins the lane when it could first run.
func (s Spec) Lane(name string) Spec { return s.with(func(o *options) { o.Lane = &name }) }

// Group says whose job this is: a tenant, a host. Groups take turns within a priority, and
// [Queue.LimitGroup] can limit them.
func (s Spec) Group(name string) Spec { return s.with(func(o *options) { o.Group = &name }) }

// After blocks the job until all of these have succeeded, beside any parents that it has already.
// Each must be committed, or enqueued in the same transaction, or the job is refused. One that is gone
// counts as succeeded.
func (s Spec) After(ids ...int64) Spec { return s.waitingFor(mustSucceed, ids) }

// AfterFinished is like [Spec.After], but a parent may also be dead or canceled. [JobInfo] says how
// many were. A parent that is given to both must succeed.
func (s Spec) AfterFinished(ids ...int64) Spec { return s.waitingFor(mustFinish, ids) }

func (s Spec) waitingFor(kind string, ids []int64) Spec {
	if len(ids) == 0 {
		return s
	}
	return s.with(func(o *options) { o.newParents = &list[parentSet]{parentSet{kind, slices.Clone(ids)}, o.newParents} })
}

func (s Spec) hasParents() bool { return s.options != nil && s.options.newParents != nil }

func (s Spec) encode() (engine.NewJob, error) {
	job := engine.NewJob{Task: s.task, Payload: s.payload}
	if err := cmp.Or(checkName("task name", s.task), s.err); err != nil || s.options == nil {
		return job, err
	}
	o := s.options.merged()
	if err := o.check(); err != nil {
		return job, err
	}
	job.Key, job.HasParents = o.Key, o.Parents != nil
	text, err := json.Marshal(o)
	if job.Options = string(text); strings.Contains(job.Options, `\u202`) {
		job.Options = lineSeparators.Replace(job.Options)
	}
	return job, err
}

// lineSeparators undoes the only escapes of json.Marshal that jsonb refuses where a database isn't UTF-8.
var lineSeparators = strings.NewReplacer(`\\`, `\\`, `\u2028`, "\u2028", `\u2029`, "\u2029")

func (o *options) check() error {
	var errs []error
	if o.Lane != nil {
		errs = append(errs, checkName("lane", *o.Lane))
	}
	if o.Group != nil {
		errs = append(errs, checkName("group", *o.Group))
	}
	if o.Mode != "" {
		errs = append(errs, checkName("key", o.Key))
	}
	metaBytes := 0
	for key, value := range o.Meta {
		errs = append(errs, checkName("metadata key", key), checkText("metadata value", value))
		metaBytes += len(key) + len(value)
	}
	switch {
	case metaBytes > bounds.MaxMetaBytes:
		return invalid("the metadata is %d bytes long, and the limit is %d", metaBytes, bounds.MaxMetaBytes)
	case o.At.Year() > 9998:
		return invalid("the run time is past the year 9998")
	case o.Priority != int(int32(o.Priority)):
		return invalid("priority %d doesn't fit 32 bits", o.Priority)
	case o.MaxAttempts != nil && (*o.MaxAttempts < 1 || *o.MaxAttempts > math.MaxInt32):
		return invalid("MaxAttempts is %d, and must be from 1 to %d", *o.MaxAttempts, math.MaxInt32)
	case o.For != nil && *o.For <= 0:
		return invalid("UniqueFor needs a positive duration")
	case len(o.Parents) > bounds.MaxParents:
		return invalid("the job has %d parents, and the limit is %d", len(o.Parents), bounds.MaxParents)
	case len(o.Parents) > 0 && slices.Min(slices.Collect(maps.Keys(o.Parents))) <= 0:
		return invalid("a parent's id is not positive")
	}
	return cmp.Or(errs...)
}

// marshal encodes a payload or a result.
func marshal(what string, v any) (string, error) {
	text, err := json.Marshal(v)
	switch {
	case err != nil:
		return "", invalid("the %s can't be marshalled: %v", what, err)
	case len(text) > bounds.MaxPayloadBytes:
		return "", invalid("the %s is %d bytes long, and the limit is %d MiB", what, len(text), bounds.MaxPayloadBytes>>20)
	case !utf8.Valid(text):
		return "", invalid("the %s holds invalid UTF-8", what)
	}
	return string(text), nil
}
