package pgworktest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/pgwork/pgwork"
)

// Enqueued returns the task's unfinished jobs in the order enqueued, as db sees them. Pass a
// transaction to include what it has not yet committed, or the pool for what is committed.
func Enqueued[T any](t testing.TB, q *Queue, db pgwork.DB, task pgwork.Task[T]) []*pgwork.Job[T] {
	t.Helper()
	// One row, because that is all a DB can return. The names are JobInfo's in JSON.
	var rows string
	check(t, "listing jobs", db.QueryRow(t.Context(), q.sql(`
		select coalesce(json_agg(j order by j.id), '[]')::text
		from (select *, group_name as "group" from pgwork.jobs
		      where task = $1 and state in ('scheduled', 'blocked', 'ready', 'running')) j`), task.Name).Scan(&rows))
	var infos []pgwork.JobInfo
	check(t, "reading jobs", json.Unmarshal([]byte(rows), &infos))

	jobs := make([]*pgwork.Job[T], len(infos))
	for i, info := range infos {
		info.Result = nil // only a finished job has one
		jobs[i] = &pgwork.Job[T]{JobInfo: info}
		check(t, fmt.Sprintf("decoding the payload of job %d", info.ID), json.Unmarshal(info.RawPayload, &jobs[i].Payload))
	}
	return jobs
}

// RequireEnqueued returns the one job among [Enqueued] that has this payload, and ends the test if
// there is none or several. Payloads are compared as a handler would get them, after a trip
// through JSON.
func RequireEnqueued[T any](t testing.TB, q *Queue, db pgwork.DB, task pgwork.Task[T], payload T) *pgwork.Job[T] {
	t.Helper()
	text, err := json.Marshal(&payload)
	check(t, "marshalling the payload", err)
	var want T
	check(t, "decoding the payload", json.Unmarshal(text, &want))

	jobs := Enqueued(t, q, db, task)
	var matches []*pgwork.Job[T]
	for _, job := range jobs {
		if bytes.Equal(job.RawPayload, text) || reflect.DeepEqual(job.Payload, want) {
			matches = append(matches, job)
		}
	}
	if len(matches) != 1 {
		t.Fatalf("pgworktest: want one %q job with payload %s, found %d%s", task.Name, text, len(matches), listing(jobs))
	}
	return matches[0]
}

// RequireNotEnqueued ends the test if [Enqueued] finds any job of the task.
func RequireNotEnqueued[T any](t testing.TB, q *Queue, db pgwork.DB, task pgwork.Task[T]) {
	t.Helper()
	if jobs := Enqueued(t, q, db, task); len(jobs) > 0 {
		t.Fatalf("pgworktest: want no %q job, found %d%s", task.Name, len(jobs), listing(jobs))
	}
}

func listing[T any](jobs []*pgwork.Job[T]) string {
	const most = 20
	var b strings.Builder
	for _, job := range jobs[:min(len(jobs), most)] {
		fmt.Fprintf(&b, "\n\tjob %d, %s: %.500s", job.ID, job.State, job.RawPayload)
	}
	if len(jobs) > most {
		fmt.Fprintf(&b, "\n\tand %d more", len(jobs)-most)
	}
	return b.String()
}
