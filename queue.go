package pgwork

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork/internal/bounds"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/store"
)

// Queue is the queue in one schema of one database. It is safe for concurrent use.
type Queue struct {
	pool       *pgxpool.Pool
	client     *store.Client
	logger     *slog.Logger
	middleware []Middleware
	waiters    waiters
}

// Options configure a [Queue].
type Options struct {
	// Schema holds the queue, and should hold nothing else. The default is "pgwork".
	Schema string
	// Logger hears of failed jobs and of trouble with the database. The default is [slog.Default].
	Logger *slog.Logger
	// Middleware wraps every enqueue and every run. The first is outermost.
	Middleware []Middleware
}

// New returns the queue in the pool's database. It does no I/O. Nil options mean the defaults.
func New(pool *pgxpool.Pool, opts *Options) (*Queue, error) {
	if pool == nil {
		return nil, invalid("the pool is nil")
	}
	opts = cmp.Or(opts, &Options{})
	schema, err := schemaNamed(opts.Schema)
	if err != nil {
		return nil, err
	}
	return &Queue{
		pool:       pool,
		client:     store.NewClient(schema),
		logger:     cmp.Or(opts.Logger, slog.Default()),
		middleware: slices.Clone(opts.Middleware),
	}, nil
}

func schemaNamed(name string) (store.Schema, error) {
	if len(name) > 63 || strings.HasPrefix(name, "pg_") || name == "$user" {
		return "", invalid("schema name %q is reserved or over 63 bytes long", name)
	}
	return store.Schema(cmp.Or(name, "pgwork")), checkText("schema name", name)
}

// Pool returns the pool that the queue was made with.
func (q *Queue) Pool() *pgxpool.Pool { return q.pool }

// Schema returns the name of the queue's schema.
func (q *Queue) Schema() string { return string(q.client.Schema) }

// Receipt says what became of an enqueued [Spec].
type Receipt struct {
	ID int64
	// Existing says that a key matched a job that was already there, whose id this is.
	Existing bool
}

// Enqueue adds a job through db. If that is a transaction, the job exists only if it commits. An
// [ErrInvalid] leaves the transaction usable.
func (q *Queue) Enqueue(ctx context.Context, db DB, job Spec) (Receipt, error) {
	receipts, err := q.EnqueueMany(ctx, db, []Spec{job})
	if err != nil {
		return Receipt{}, err
	}
	return receipts[0], nil
}

// EnqueueMany adds all of the jobs or none, in order, in one statement. It takes up to a million
// jobs and 256 MiB.
func (q *Queue) EnqueueMany(ctx context.Context, db DB, jobs []Spec) ([]Receipt, error) {
	if err := checkDB(db); err != nil || len(jobs) == 0 {
		return nil, err
	}
	receipts, err := q.wrapEnqueue(ctx, jobs, func(ctx context.Context, jobs []Spec) ([]Receipt, error) {
		rows, err := newJobs(withoutRaising(jobs))
		if err != nil {
			return nil, err
		}
		ids, existing, err := q.client.Enqueue(ctx, db, rows)
		if err != nil {
			return nil, err
		} else if len(ids) == 1 && ids[0] < 0 {
			return nil, invalid("parent %d was never enqueued, or its transaction has yet to commit", -ids[0])
		}
		receipts := make([]Receipt, len(ids))
		for i, id := range ids {
			receipts[i] = Receipt{id, len(existing) > 0 && existing[i]}
		}
		return receipts, nil
	})
	if err == nil && len(receipts) != len(jobs) {
		return nil, fmt.Errorf("pgwork: middleware returned %d receipts for %d jobs", len(receipts), len(jobs))
	}
	return receipts, err
}

// withoutRaising asks the database to report a bad parent in its result, since an error would abort
// the caller's transaction.
func withoutRaising(jobs []Spec) []Spec {
	if i := slices.IndexFunc(jobs, Spec.hasParents); i >= 0 {
		jobs = slices.Clone(jobs)
		jobs[i] = jobs[i].with(func(o *options) { o.NoRaise = true })
	}
	return jobs
}

// newJobs checks specs and encodes them for the store.
func newJobs(specs []Spec) ([]engine.NewJob, error) {
	if len(specs) > bounds.MaxCallJobs {
		return nil, invalid("%d jobs are enqueued at once, and the limit is %d", len(specs), bounds.MaxCallJobs)
	}
	jobs, bytes := make([]engine.NewJob, len(specs)), 0
	for i, s := range specs {
		job, err := s.encode()
		if err != nil && len(specs) > 1 {
			return nil, fmt.Errorf("the job at index %d: %w", i, err)
		} else if err != nil {
			return nil, err
		}
		if bytes += len(job.Task) + len(job.Payload) + len(job.Options); bytes > bounds.MaxCallBytes {
			return nil, invalid("the jobs enqueued at once are over %d MiB", bounds.MaxCallBytes>>20)
		}
		jobs[i] = job
	}
	return jobs, nil
}

// Get returns a job, or [ErrNotFound]. A job that succeeded is gone, unless it has a result or its task
// has a Keep.
func (q *Queue) Get(ctx context.Context, id int64) (*JobInfo, error) {
	infos, err := q.getMany(ctx, []int64{id})
	if err != nil {
		return nil, err
	} else if len(infos) == 0 {
		return nil, jobNotFound(id)
	}
	return infos[0], nil
}

func (q *Queue) getMany(ctx context.Context, ids []int64) ([]*JobInfo, error) {
	var (
		batch pgx.Batch // runs as one transaction
		infos []*JobInfo
	)
	batch.Queue(store.ISODates)
	batch.Queue(q.client.SQL(`select `+store.InfoColumns+` from pgwork.get_jobs($1) j`), ids).Query(func(rows pgx.Rows) (err error) {
		infos, err = pgx.CollectRows(rows, pgx.RowToAddrOfStructByName[JobInfo])
		return err
	})
	err := q.pool.SendBatch(ctx, &batch).Close()
	return infos, q.client.Explain(err)
}

func jobNotFound(id int64) error { return fmt.Errorf("%w: job %d", ErrNotFound, id) }

// Cancel ends an unfinished job. If it is running, its handler's context is canceled once db
// commits, and it keeps its lane and key until the handler returns. A job that has finished is an
// [ErrConflict], and one that is gone is [ErrNotFound].
func (q *Queue) Cancel(ctx context.Context, db DB, id int64) error {
	if err := checkDB(db); err != nil {
		return err
	}
	switch canceled, err := q.client.Cancel(ctx, db, id); {
	case err != nil:
		return err
	case canceled == nil:
		return jobNotFound(id)
	case !*canceled:
		return fmt.Errorf("%w: job %d has already finished", ErrConflict, id)
	}
	return nil
}

// CancelKey cancels, as [Queue.Cancel] does, the task's unfinished job with this key, and its
// successor if it has one. It returns [ErrNotFound] if there is neither.
func (q *Queue) CancelKey(ctx context.Context, db DB, task, key string) error {
	if err := cmp.Or(checkDB(db), checkName("task name", task), checkName("key", key)); err != nil {
		return err
	}
	canceled, err := q.client.CancelKey(ctx, db, task, key)
	if err == nil && canceled == 0 {
		return fmt.Errorf("%w: task %q has no unfinished job with key %q", ErrNotFound, task, key)
	}
	return err
}
