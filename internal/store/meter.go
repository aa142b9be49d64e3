package store

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"
)

const (
	// timePerByte is the silence that a call earns by what it sends: 10 s for each MB. The bytes may
	// still be in the network's buffers, and then the server has to store them.
	timePerByte = 10 * time.Microsecond
	// writeSize is how much of a large request must be taken to count as progress.
	writeSize = 64 << 10
)

var errSilent = errors.New("the database has stopped answering")

// A meter tells a slow call, which may take as long as it needs, from one that is stuck.
type meter struct {
	total      *meter // also told of progress, unless nil
	progressAt atomic.Pointer[time.Time]
	sent       atomic.Int64
}

func (m *meter) noteProgress() {
	for now := time.Now(); m != nil; m = m.total {
		m.progressAt.Store(&now)
	}
}

// silence is the time since the last progress, or since start if that is later.
func (m *meter) silence(start time.Time) time.Duration {
	if at := m.progressAt.Load(); at != nil && at.After(start) {
		start = *at
	}
	return time.Since(start)
}

// watch returns a context that ends, with the cause errSilent, after a silence longer than patience.
func (m *meter) watch(ctx context.Context, patience time.Duration) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	start, sentBefore := time.Now(), m.sent.Load()
	timer := time.AfterFunc(patience, func() {
		for {
			left := patience + time.Duration(m.sent.Load()-sentBefore)*timePerByte - m.silence(start)
			if left <= 0 {
				cancel(errSilent)
			}
			select {
			case <-ctx.Done():
				return
			case <-time.After(left):
			}
		}
	})
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}

// take waits for a token, for as long as the calls that hold them make progress.
func (m *meter) take(ctx context.Context, tokens <-chan struct{}, patience time.Duration) error {
	select {
	case <-tokens:
		return nil
	default:
	}
	ctx, stop := m.watch(ctx, patience)
	defer stop()
	select {
	case <-tokens:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

type meteredConn struct {
	net.Conn
	meter *meter
}

func (c meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.meter.noteProgress()
	}
	return n, err
}

// Write counts no small request as progress, since a dead network takes those too.
func (c meteredConn) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		n, err = c.Conn.Write(p[written:min(written+writeSize, len(p))])
		written += n
		if sent := c.meter.sent.Add(int64(n)); sent/writeSize > (sent-int64(n))/writeSize {
			c.meter.noteProgress()
		}
	}
	return written, err
}
