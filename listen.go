package pgwork

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"time"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/store"
)

const (
	// listenSilence is how long a listener usually waits for a notification before it pings.
	listenSilence = 3 * time.Second
	// probeWait is how long a notification that was sent may take to arrive.
	probeWait = 500 * time.Millisecond
)

var (
	errNotifyOff = errors.New("notifications are off")
	errDeaf      = errors.New("LISTEN delivers nothing")
	errUnproven  = errors.New("a notification came only in the middle of a statement")
)

// listener turns notifications into one worker's wake-ups. They only make things prompt: a worker also polls.
type listener struct {
	engine  *engine.Engine
	store   *store.Worker
	channel string
	logger  *slog.Logger
	// proven says that a notification has come this way, so no pooler is in between.
	proven bool
}

func (l *listener) run(ctx context.Context) {
	for failures := 0; ; failures++ {
		heard, err := l.session(ctx, l.store.Direct())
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
func (l *listener) session(ctx context.Context, conn *store.Direct) (heard bool, err error) {
	if !l.proven {
		if err := l.probe(ctx, conn); err != nil {
			return false, err
		}
		l.proven = true
	}
	stop, err := conn.Listen(ctx, l.channel, l.engine.Notify)
	if err != nil {
		return false, err
	}
	defer stop()
	l.engine.SetListening(true)
	for silence := l.engine.IdleInterval(listenSilence); err == nil; {
		select {
		case <-ctx.Done():
			err = ctx.Err()
		case <-conn.Lost():
			err = conn.Err()
		case <-time.After(silence - conn.Silence()):
			if conn.Silence() >= silence {
				err = conn.Ping(ctx)
			}
		}
	}
	return true, err
}

// probe sends a notification from another connection, and waits for it. Its channel is used only
// once, since a pooler would pass the subscription on to its other clients.
func (l *listener) probe(ctx context.Context, conn *store.Direct) error {
	channel := "pgwork_probe_" + rand.Text()
	waiting, arrived := context.WithCancel(ctx)
	defer arrived()
	stop, err := conn.Listen(ctx, channel, func(string) { arrived() })
	if err != nil {
		return err
	}
	defer stop()
	bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), listenSilence) // a short run shouldn't cost a connection
	defer cancel()
	if on, err := l.store.Notify(bounded, channel); err != nil {
		return err
	} else if !on {
		return errNotifyOff
	}
	if engine.Sleep(waiting, probeWait) {
		if err := conn.Ping(ctx); err != nil { // a server sends what it owes before it answers
			return err
		} else if engine.Sleep(waiting, probeWait) {
			return errDeaf
		}
	}
	if !conn.Proven() {
		return errUnproven
	}
	return nil
}
