package store

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork/internal/engine"
)

var errUnknownWorker = errors.New("the direct connection's database doesn't know this worker")

// renewal is one try at renewing leases.
type renewal struct {
	engine.Renewal
	tx    *pipeline
	known bool
}

func (w *Worker) newRenewal(leases []int64, claimAge time.Duration) *renewal {
	var claimedWithin *time.Duration
	if claimAge > 0 {
		claimedWithin = new(claimAge + w.Lease) // the extra is for the time that this call takes to arrive
	}
	r := &renewal{tx: w.begin()}
	r.tx.queue(`set local lock_timeout = '10ms'`) // only a lock on a whole table can be in the way
	r.tx.queue(`select renewed, lost, known from pgwork.renew_leases($1, $2, $3, pg_catalog.clock_timestamp() - $4::interval)`,
		w.id, leases, w.Lease, claimedWithin).QueryRow(into(&r.Renewed, &r.Lost, &r.known))
	return r
}

// renewIfLate ends a transaction that claims. Its commit waits until the network has taken most of the
// reply, and by then the new leases may have run out before anyone could see them to renew them.
func (p *pipeline) renewIfLate() {
	p.queue(`select case when pg_catalog.clock_timestamp() - pg_catalog.now() > $2::interval / 4
		then (pgwork.renew_leases($1, null, $2, pg_catalog.now())).known end`, p.w.id, p.w.Lease)
}

// Renew implements [engine.Store]. It takes the direct connection, where no other call can be in its
// way. If that fails or is slow, it races the worker's other connections against it.
func (w *Worker) Renew(ctx context.Context, leases []int64, claimAge time.Duration) (engine.Renewal, error) {
	type answer struct {
		*renewal
		err error
	}
	start := func(send func(*renewal) error) <-chan answer {
		answered, r := make(chan answer, 1), w.newRenewal(leases, claimAge)
		go func() { answered <- answer{r, send(r)} }()
		return answered
	}
	var direct, fallback <-chan answer
	for retry := time.After(0); ; {
		select {
		case <-retry:
			if retry = time.After(w.Lease / 8); direct == nil {
				d := w.Direct()
				direct = start(func(r *renewal) error { return w.renewDirectly(ctx, d, r) })
				continue
			}
		case a := <-direct:
			if direct = nil; a.err == nil {
				return a.Renewal, nil
			}
		case a := <-fallback:
			return a.Renewal, a.err
		}
		if fallback == nil {
			fallback = start(func(r *renewal) error { return r.tx.commit(ctx) })
		}
	}
}

// renewDirectly replaces the connection the first time that the server refuses, since it may have turned
// read-only or lost its role. A refusal that lasts, as for a role that may only listen, leaves it alone.
func (w *Worker) renewDirectly(ctx context.Context, d *Direct, r *renewal) error {
	var refusal error
	if err := d.do(ctx, minPatience, func(ctx context.Context, conn *pgx.Conn) error {
		if refusal = r.tx.send(ctx, conn); refusal == nil {
			w.directRefused.Store(false)
			return nil
		} else if conn.IsClosed() || !Locked(refusal) && !w.directRefused.Swap(true) {
			return refusal
		}
		return rollBack(ctx, conn)
	}); err != nil {
		return err
	}
	if refusal == nil && !r.known {
		return errUnknownWorker
	}
	return refusal
}
