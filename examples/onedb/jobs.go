package main

import (
	"context"
	_ "embed"
	"encoding/json"
	"hash/crc32"
	"strings"
	"time"

	"github.com/pgwork/pgwork"
)

//go:embed schema.sql
var schema string

var (
	index = pgwork.Task[int64]{Name: "index"} // added by a trigger
	sweep = pgwork.Task[struct{}]{Name: "sweep"}

	// embedLimit is what the embedding service allows for indexing, over all our processes.
	embedLimit = pgwork.Limit{Rate: 5, Per: time.Second}
)

type service struct {
	q *pgwork.Queue
	// embed is the outside call. It returns a vector as pgvector writes one.
	embed func(ctx context.Context, text string) (string, error)
}

func (s *service) setUp(ctx context.Context) error {
	if _, err := s.q.Pool().Exec(ctx, schema); err != nil {
		return err
	}
	return s.q.LimitTask(ctx, s.q.Pool(), index.Name, embedLimit)
}

func (s *service) work(ctx context.Context) error {
	opts := &pgwork.WorkOptions{Schedules: []pgwork.Schedule{{Name: "sweep", Cron: "@every 2s", Spec: sweep.With(struct{}{})}}}
	return s.q.Work(ctx, opts, index.Handler(s.index), sweep.Handler(s.sweep))
}

// index can't overwrite newer words with older: jobs with one key never overlap, and an edit during
// this run adds a successor.
func (s *service) index(ctx context.Context, job *pgwork.Job[int64]) error {
	var text string
	if err := s.q.Pool().QueryRow(ctx, `select body->>'text' from documents where id = $1`, job.Payload).Scan(&text); err != nil {
		return err
	}
	vector, err := s.embed(ctx, text)
	if err != nil {
		return err
	}
	_, err = s.q.Pool().Exec(ctx, `update documents set words = to_tsvector('english', $2), embedding = $3::text::vector
		where id = $1`, job.Payload, text, vector)
	return err
}

func (s *service) sweep(ctx context.Context, _ *pgwork.Job[struct{}]) error {
	_, err := s.q.Pool().Exec(ctx, `delete from cache where expires_at < now()`)
	return err
}

// trigrams stands in for an embedding service: texts that are spelled alike get vectors that are near.
func trigrams(_ context.Context, text string) (string, error) {
	var counts [64]int
	padded := []byte(" " + strings.ToLower(text) + "  ")
	for i := range len(padded) - 2 {
		counts[crc32.ChecksumIEEE(padded[i:i+3])%64]++
	}
	vector, err := json.Marshal(counts)
	return string(vector), err
}
