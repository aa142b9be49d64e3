package admin

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/schema"
	"github.com/pgwork/pgwork/internal/store"
)

const (
	// maxDeadRows is how many a table may have beyond vacuum's care.
	maxDeadRows = 100_000
	// minFreeConnections is what two more workers need.
	minFreeConnections = 6
)

// Check is one thing that [Client.Doctor] looked at.
type Check struct {
	// Name is grants, schema, snapshots, bloat, listen, connections or workers.
	Name string `json:"name"`
	// Problems is empty if all is well.
	Problems []Problem `json:"problems"`
}

// Problem is something amiss, and what to do about it.
type Problem struct {
	Cause string `json:"cause"`
	Cure  string `json:"cure"`
}

// DoctorOptions say what [Client.Doctor] takes for a problem. A zero field takes its default.
type DoctorOptions struct {
	// SnapshotAge is how long a transaction may stay open. The default is 5 minutes.
	SnapshotAge time.Duration
}

// Doctor looks for what commonly ails a queue, and changes nothing. It leaves out the checks that a
// missing schema or grant rules out. On an error it returns the checks made so far.
func (c *Client) Doctor(ctx context.Context, opts *DoctorOptions) ([]Check, error) {
	d := &doctor{c: c, opts: *cmp.Or(opts, &DoctorOptions{}), usable: true}
	var checks []Check
	for _, check := range []struct {
		name        string
		run         func(context.Context) ([]Problem, error)
		needsAccess bool
	}{
		{"grants", d.grants, false},
		{"schema", d.version, true},
		{"snapshots", d.snapshots, false},
		{"bloat", d.bloat, false},
		{"listen", d.listen, false},
		{"connections", d.connections, false},
		{"workers", d.workers, true},
	} {
		if check.needsAccess && !d.usable {
			continue
		}
		problems, err := check.run(ctx)
		if err != nil {
			return checks, err
		}
		checks = append(checks, Check{check.name, append([]Problem{}, problems...)})
		if len(problems) > 0 && (check.name == "grants" || check.name == "schema") {
			d.usable = false
		}
	}
	return checks, nil
}

type doctor struct {
	c    *Client
	opts DoctorOptions
	// usable says that no check has found fault with the schema or the grants.
	usable bool
}

func (d *doctor) grants(ctx context.Context) (problems []Problem, err error) {
	lacks, err := readRecords[struct {
		Role              string
		Usage             bool
		Functions, Tables int
	}](ctx, d.c, "privileges", args{"schema": d.c.q.Schema()})
	if len(lacks) == 0 {
		return nil, err
	}
	lack := lacks[0]
	schema, role := pgx.Identifier{d.c.q.Schema()}.Sanitize(), pgx.Identifier{lack.Role}.Sanitize()
	need := func(missing bool, cause, grant string) {
		if missing {
			problems = append(problems, Problem{
				fmt.Sprintf("role %s %s", role, cause),
				fmt.Sprintf("as the schema's owner: grant %s schema %s to %s;", grant, schema, role),
			})
		}
	}
	need(lack.Usage, "can't use the schema", "usage on")
	need(lack.Functions > 0, "can't call all of its functions, as workers and operators must", "execute on all functions in")
	need(lack.Tables > 0, "can't read all of its tables, as operators must", "select on all tables in")
	return problems, nil
}

func (d *doctor) version(ctx context.Context) ([]Problem, error) {
	v, err := read(ctx, d.c, func(s session) (store.Version, error) { return d.c.schema.Version(ctx, s.tx) })
	switch {
	case err != nil:
		return nil, err
	case v.Check(d.c.schema, schema.Current.Version) == nil:
		return d.damage(ctx)
	case v.Version == 0:
		return []Problem{{fmt.Sprintf("schema %q holds no queue", d.c.schema), `check the database and the schema's name, or run "pgwork migrate"`}}, nil
	}
	cure := `run "pgwork migrate"`
	if v.Version > schema.Current.Version {
		cure = "upgrade pgwork"
	}
	return []Problem{{fmt.Sprintf("schema %q is at version %d, and this program is for version %d", d.c.schema, v.Version, schema.Current.Version), cure}}, nil
}

func (d *doctor) damage(ctx context.Context) ([]Problem, error) {
	damage, err := d.c.schema.Damage(ctx, d.c.q.Pool())
	if err != nil || damage.None() {
		return nil, err
	}
	cure := `run "pgwork migrate" as its owner`
	if damage.Exposed {
		cure += `, and grant each role what it needs (see "Roles" in docs/production.md)`
	}
	return []Problem{{fmt.Sprintf("schema %q needs mending, as %s", d.c.schema, damage), cure}}, nil
}

func (d *doctor) snapshots(ctx context.Context) ([]Problem, error) {
	problems, err := readRecords[Problem](ctx, d.c, "horizon",
		args{"seconds": cmp.Or(d.opts.SnapshotAge, 5*time.Minute).Seconds(), "transactions": 1_000_000})
	for i := range problems {
		problems[i].Cause += ", so PostgreSQL can't clean up after finished jobs"
	}
	return problems, err
}

func (d *doctor) bloat(ctx context.Context) ([]Problem, error) {
	return readRecords[Problem](ctx, d.c, "bloat", args{"schema": d.c.q.Schema(), "rows": maxDeadRows})
}

func (d *doctor) notifyOff(ctx context.Context) ([]Problem, error) {
	return read(ctx, d.c, func(s session) ([]Problem, error) {
		setting, err := scalar[string](ctx, s, `select coalesce(current_setting(@name::text, true), '')`, args{"name": "pgwork.notify"})
		if slices.Contains([]string{"off", "false", "0"}, strings.ToLower(setting)) {
			return []Problem{{
				"pgwork.notify is off, so a job waits for a worker's next poll",
				"unless that is meant, reset pgwork.notify for this role or database",
			}}, nil
		} else if err != nil || !d.usable {
			return nil, err
		}
		if on, err := scalar[bool](ctx, s, `select pgwork.notifying()`, nil); err != nil || on {
			return nil, err
		}
		return []Problem{{
			"notifications are off for this queue, so a job waits for a worker's next poll",
			s.schema.SQL("unless that is meant, restart the workers after: select pgwork.set_notify(true);"),
		}}, nil
	})
}

// listen sends a notification from one connection to another, on a channel that no worker hears.
func (d *doctor) listen(ctx context.Context) ([]Problem, error) {
	if problems, err := d.notifyOff(ctx); err != nil || len(problems) > 0 {
		return problems, err
	}
	pool := d.c.q.Pool()
	pooled, err := pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	conn := pooled.Hijack()
	defer conn.Close(ctx)
	channel := "pgwork_doctor_" + strings.ToLower(rand.Text())
	if _, err = conn.Exec(ctx, "listen "+channel); err == nil {
		defer func() { _, _ = conn.Exec(ctx, "unlisten "+channel) }() // a pooler would pass it on
		_, err = pool.Exec(ctx, "notify "+channel)
	}
	if err != nil {
		return []Problem{{"LISTEN could not be tried: " + err.Error(), "connect to the primary, with two connections to spare"}}, ctx.Err()
	}
	wait, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if _, err := conn.WaitForNotification(wait); !errors.Is(err, context.DeadlineExceeded) {
		return nil, err
	}
	return []Problem{{
		"LISTEN delivers nothing, as behind a transaction pooler, so a job waits for a worker's next poll",
		"give workers a direct route to PostgreSQL in WorkOptions.ListenPool",
	}}, ctx.Err()
}

func (d *doctor) connections(ctx context.Context) ([]Problem, error) {
	limits, err := readRecords[struct {
		Name       string
		Size, Free int
	}](ctx, d.c, "connections", nil)
	if err != nil || limits[0].Free >= minFreeConnections {
		return nil, err
	}
	return []Problem{{
		fmt.Sprintf("%d of %d connections are free, and each worker needs up to 3", max(limits[0].Free, 0), limits[0].Size),
		"raise " + limits[0].Name + ", shrink your pools, or put a pooler in front",
	}}, nil
}

func (d *doctor) workers(ctx context.Context) (problems []Problem, err error) {
	stats, err := d.c.Stats(ctx)
	for _, task := range stats {
		// Only a worker gives a lane's first job its turn, so with none, that job is still blocked.
		waiting := task.Counts[pgwork.StateReady].Add(task.Counts[pgwork.StateBlocked])
		switch {
		case waiting.N > 0 && task.Workers == 0:
			problems = append(problems, Problem{
				fmt.Sprintf("no live worker handles task %q (jobs waiting: %s)", task.Task, waiting),
				"start a worker with a handler for it; if the name is a mistake, cancel its jobs",
			})
		case waiting.N > 0 && task.Paused:
			problems = append(problems, Problem{
				fmt.Sprintf("task %q is paused (jobs waiting: %s)", task.Task, waiting), `run "pgwork resume" for it`,
			})
		}
	}
	return problems, err
}
