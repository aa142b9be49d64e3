// Package pgwork is a job queue that lives in your PostgreSQL database. Jobs are enqueued inside
// your own transactions, and workers run in your own process.
//
// A [Task] names a kind of job and the type of its payload. [Task.With] makes a [Spec], which
// [Queue.Enqueue] stores, and [Task.Handler] makes a [Handler], which [Queue.Work] runs.
//
// # Shaping the work
//
//   - When: [Spec.At], [Spec.Delay], [Spec.Priority] and [Schedule].
//   - How often: [Spec.Unique], [Spec.UniqueFor], [Spec.Debounce] and [Spec.Throttle].
//   - In what order: [Spec.Lane], [Spec.After], [Spec.AfterFinished] and [Job.Then].
//   - How fairly and how fast: [Spec.Group], [Queue.LimitTask] and [Queue.LimitGroup].
//
// # Ending a run
//
// A handler returns nil to succeed, or an error to be retried with backoff. [Permanent] ends the
// retries, and [Snooze] puts the job off without spending an attempt. [Job.Complete] ties success
// to the handler's own transaction, and [Step] saves progress within a job.
//
// # What is promised
//
// A job whose transaction commits runs at least once, and one whose transaction rolls back never
// runs. A crash or an outage can make a job run again, so handlers should be idempotent or use
// [Job.Complete]. A crashed worker's jobs run elsewhere within about one lease and spend no attempt.
// Workers work around your transactions and take nothing from your pool. docs/guarantees.md has
// every promise, and the test that holds it.
package pgwork
