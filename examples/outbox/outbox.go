package main

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/pgwork/pgwork"
)

const (
	stream    = "orders"
	group     = "warehouse"
	batchSize = 1000
)

const tables = `
	create table orders (id bigint generated always as identity primary key);
	create table received (event_id text primary key, event jsonb not null)`

type orderPlaced struct{ Order int64 }

// An event must outlast any outage of Redis.
var publish = pgwork.Task[orderPlaced]{
	Name: "publish", MaxAttempts: math.MaxInt32, Backoff: func(int) time.Duration { return time.Second },
}

// placeOrders stages an event for each order, in the orders' own transaction.
func placeOrders(ctx context.Context, q *pgwork.Queue, n int) error {
	return pgx.BeginFunc(ctx, q.Pool(), func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, `insert into orders select from generate_series(1, $1) returning id`, n)
		events, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (pgwork.Spec, error) {
			event, err := pgx.RowToStructByPos[orderPlaced](row)
			return publish.With(event), err
		})
		if err == nil {
			_, err = q.EnqueueMany(ctx, tx, events)
		}
		return err
	})
}

// relay adds a batch to the stream in one round trip. A relay that dies before its success is stored
// sends the batch again, so each entry carries its job's UID.
func relay(client *redis.Client) func(context.Context, []*pgwork.Job[orderPlaced]) error {
	return func(ctx context.Context, jobs []*pgwork.Job[orderPlaced]) error {
		pipe := client.Pipeline()
		for _, job := range jobs {
			pipe.XAdd(ctx, &redis.XAddArgs{Stream: stream, Values: []any{"id", job.UID(), "event", []byte(job.RawPayload)}})
		}
		_, err := pipe.Exec(ctx)
		return err
	}
}

// A reader is one consumer of the group. Its name must survive a restart, since entries that it has
// read and not acknowledged stay its own.
type reader struct {
	name    string
	client  *redis.Client
	db      *pgxpool.Pool
	stored  int
	repeats int
}

// readUntil reads until it has stored that many events, through any outage.
func (r *reader) readUntil(ctx context.Context, events int) error {
	for r.stored < events && ctx.Err() == nil {
		// "0" is what this consumer left unacknowledged, and ">" what is new.
		if err := errors.Join(r.read(ctx, "0"), r.read(ctx, ">")); err != nil {
			slog.Warn("reading the stream", "error", err)
			time.Sleep(200 * time.Millisecond)
		}
	}
	return ctx.Err()
}

// read stores entries before it acknowledges them. The table's key drops the repeats.
func (r *reader) read(ctx context.Context, from string) error {
	streams, err := r.client.XReadGroup(ctx, &redis.XReadGroupArgs{
		Group: group, Consumer: r.name, Streams: []string{stream, from}, Count: batchSize, Block: 100 * time.Millisecond,
	}).Result()
	if errors.Is(err, redis.Nil) || err == nil && len(streams[0].Messages) == 0 {
		return nil
	} else if err != nil {
		return err
	}
	var entries, ids, events []string
	for _, m := range streams[0].Messages {
		id, _ := m.Values["id"].(string)
		event, _ := m.Values["event"].(string)
		entries, ids, events = append(entries, m.ID), append(ids, id), append(events, event)
	}
	tag, err := r.db.Exec(ctx, `insert into received
		select * from unnest($1::text[], $2::text[]::jsonb[]) on conflict do nothing`, ids, events)
	if err != nil {
		return err
	}
	r.stored += int(tag.RowsAffected())
	r.repeats += len(entries) - int(tag.RowsAffected())
	return r.client.XAck(ctx, stream, group, entries...).Err()
}
