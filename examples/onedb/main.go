// Command onedb is an HTTP service that needs nothing but PostgreSQL: documents, two kinds of search,
// a cache, a status machine, idempotency keys, a rate-limited outside call and keyset pages.
package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/examples/internal/scratch"
	"github.com/pgwork/pgwork/internal/pgtest"
)

const tour = `Serving until Ctrl-C. Try:

  curl %[1]s/documents -H 'Idempotency-Key: a' -d '{"text": "Queues in PostgreSQL"}'
  curl %[1]s/documents -d '{"text": "A PostgreSQL queue"}'
  curl %[1]s/documents/2 -X PUT -d '{"text": "A fast PostgreSQL queue"}'
  curl '%[1]s/documents?after=1'
  curl %[1]s/documents/1/review -X POST     # a second time: 409
  curl '%[1]s/search?q=queue'
  curl %[1]s/documents/1/similar
`

func main() {
	scratch.Main(func(ctx context.Context) error {
		return scratch.WithQueue(ctx, startPostgres, func(q *pgwork.Queue) error {
			s := &service{q: q, embed: trigrams}
			if err := s.setUp(ctx); err != nil {
				return err
			}
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				return err
			}
			server := &http.Server{Handler: s.routes(), ReadHeaderTimeout: 10 * time.Second}
			defer server.Close()
			go func() { _ = server.Serve(listener) }()
			fmt.Printf(tour, "http://"+listener.Addr().String())
			return s.work(ctx)
		})
	})
}

func startPostgres(ctx context.Context) (*pgtest.Server, error) {
	return pgtest.Start(ctx, pgtest.Config{Vector: true})
}
