package pgwork

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/store"
)

const (
	// listenSilence is how long a listener waits for a notification before it pings.
	listenSilence = 3 * time.Second
	// listenTimeout bounds each of a listener's statements.
	listenTimeout = 3 * time.Second
)

var (
	errNotifyOff = errors.New("notifications are off")
	errDeaf      = errors.New("LISTEN delivers nothing")
)

// listener turns notifications into wake-ups. They only make things prompt: a worker also polls.
type listener struct {
	engine  *engine.Engine
	pool    *pgxpool.Pool
	store   *store.Worker
	channel string
	logger  *slog.Logger
	// proven says that a notification has come this way, so no pooler is in between.
	proven bool
}

func (l *listener) run(ctx context.Context) {
	for failures := 0; ; failures++ {
		heard, err := l.session(ctx)
		l.engine.SetListening(false)
		switch {
		case ctx.Err() != nil || errors.Is(err, errNotifyOff):
			return
		case errors.Is(err, errDeaf):
			l.logger.Info("pgwork: LISTEN delivers nothing, as behind a transaction pooler, so this worker polls; " +
				"set WorkOptions.ListenPool to a direct route for prompt starts")
			return
		case heard:
			failures = 0
			l.logger.Warn("pgwork: lost the LISTEN connection; polling until it is back", "error", err)
		case failures == 20:
			l.logger.Warn("pgwork: can't LISTEN; polling until that works", "error", err)
		}
		engine.Sleep(ctx, engine.RetryDelay(failures))
	}
}

// session listens on one connection until that fails, and reports whether it got that far.
func (l *listener) session(ctx context.Context) (heard bool, err error) {
	pooled, err := l.pool.Acquire(ctx)
	if err != nil {
		return false, err
	}
	conn := pooled.Hijack()
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 250*time.Millisecond)
		defer cancel()
		_ = conn.Close(ctx)
	}()
	if !l.proven {
		if err := l.probe(ctx, conn); err != nil {
			return false, err
		}
	}
	if err := l.listen(ctx, conn, l.channel); err != nil {
		return false, err
	}
	l.engine.SetListening(true)
	for {
		topic, silent, err := next(ctx, conn, listenSilence)
		if silent {
			err = l.exec(ctx, conn, "-- ping")
		} else if err == nil {
			l.engine.Notify(topic)
		}
		if err != nil {
			return true, err
		}
	}
}

// probe sends a notification from another connection, and waits for it. Its channel is used only
// once, since a pooler would pass the subscription on to its other clients.
func (l *listener) probe(ctx context.Context, conn *pgx.Conn) error {
	channel := "pgwork_probe_" + rand.Text()
	if err := l.listen(ctx, conn, channel); err != nil {
		return err
	}
	bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), listenTimeout)
	defer cancel()
	if on, err := l.store.Notify(bounded, channel); err != nil {
		return err
	} else if !on {
		return errNotifyOff
	}
	for pinged := false; ; {
		_, silent, err := next(ctx, conn, 500*time.Millisecond)
		switch {
		case silent && pinged:
			return errDeaf
		case silent: // a server sends what it owes before it answers
			pinged, err = true, l.exec(ctx, conn, "-- ping")
		case err == nil:
			l.proven = true
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func (l *listener) listen(ctx context.Context, conn *pgx.Conn, channel string) error {
	return l.exec(ctx, conn, "listen "+pgx.Identifier{channel}.Sanitize())
}

func (l *listener) exec(ctx context.Context, conn *pgx.Conn, statement string) error {
	ctx, cancel := context.WithTimeout(ctx, listenTimeout)
	defer cancel()
	_, err := conn.Exec(ctx, statement)
	return err
}

// next waits for a notification's topic, or for that much silence.
func next(ctx context.Context, conn *pgx.Conn, silence time.Duration) (topic string, silent bool, err error) {
	bounded, cancel := context.WithTimeout(ctx, silence)
	defer cancel()
	n, err := conn.WaitForNotification(bounded)
	if n != nil {
		return n.Payload, false, nil
	}
	return "", ctx.Err() == nil && bounded.Err() != nil, err
}
