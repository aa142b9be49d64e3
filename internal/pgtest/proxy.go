package pgtest

import (
	"bytes"
	"net"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// searchableBytes is how much of what a client first sends BlackholeSenders can search.
const searchableBytes = 64 << 10

// Proxy is a faulty network on loopback in front of a database. It is safe for concurrent use.
//
// A black hole behaves as a partition does: neither side sees an error or a close, and what was
// sent meanwhile arrives after [Proxy.Restore].
type Proxy struct {
	// URL reaches the database through the proxy, without TLS.
	URL string

	listener net.Listener
	running  sync.WaitGroup

	mu                sync.Mutex
	changed           *sync.Cond // on mu: traffic may flow again, or a link was closed
	network, address  string
	links             map[*link]bool
	cut               bool
	delay             time.Duration
	bitsPerSecond     int
	requests, replies direction
}

// A direction is one way through the proxy, for all links. Proxy.mu guards it.
type direction struct {
	held bool
	// freeAt is when the bytes that were let through so far will have passed.
	freeAt time.Time
}

// A link is one proxied connection. Proxy.mu guards held and sent.
type link struct {
	client, server net.Conn
	held           bool
	sent           []byte
}

// StartProxy starts a proxy to dbURL, which the caller closes. Tests use [NewProxy].
func StartProxy(dbURL string) (*Proxy, error) {
	p := &Proxy{links: map[*link]bool{}}
	p.changed = sync.NewCond(&p.mu)
	err := p.Retarget(dbURL)
	if err != nil {
		return nil, err
	}
	if p.listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
		return nil, err
	}
	if p.URL, err = viaLoopback(dbURL, p.listener.Addr().String()); err != nil {
		p.listener.Close()
		return nil, err
	}
	p.running.Go(func() {
		for {
			client, err := p.listener.Accept()
			if err != nil {
				return
			}
			p.running.Go(func() { p.connect(client) })
		}
	})
	return p, nil
}

// Close ends every connection and waits for the proxy's goroutines.
func (p *Proxy) Close() {
	p.listener.Close()
	p.Cut()
	p.running.Wait()
}

// Cut closes every connection, and each new one until Restore.
func (p *Proxy) Cut() {
	p.change(func() {
		p.cut = true
		for l := range p.links {
			p.drop(l)
		}
	})
}

// Blackhole silences every connection, new ones too, until Restore.
func (p *Proxy) Blackhole() { p.change(func() { p.requests.held, p.replies.held = true, true }) }

// BlackholeReplies lets statements reach the server but holds its answers. A Cut then loses them.
func (p *Proxy) BlackholeReplies() { p.change(func() { p.replies.held = true }) }

// BlackholeSenders silences the open connections whose client has sent text, in any letter case,
// and returns how many there are. Text can be SQL, such as "listen ", or an application_name.
func (p *Proxy) BlackholeSenders(text string) (n int) {
	p.change(func() {
		for l := range p.links {
			if bytes.Contains(bytes.ToLower(l.sent), bytes.ToLower([]byte(text))) {
				l.held = true
				n++
			}
		}
	})
	return n
}

// Restore ends a cut and every black hole. A delay stays.
func (p *Proxy) Restore() {
	p.change(func() {
		p.cut, p.requests.held, p.replies.held = false, false, false
		for l := range p.links {
			l.held = false
		}
	})
}

// Delay adds d to every round trip, without limiting bandwidth.
func (p *Proxy) Delay(d time.Duration) { p.change(func() { p.delay = d }) }

// Limit lets that many bits a second pass in each direction, or any number if it is 0. Connections
// share them, taking turns of a hundredth of a second.
func (p *Proxy) Limit(bitsPerSecond int) { p.change(func() { p.bitsPerSecond = bitsPerSecond }) }

// Retarget sends new connections to dbURL's server, as a failover does. Open ones stay.
func (p *Proxy) Retarget(dbURL string) error {
	target, err := pgconn.ParseConfig(dbURL)
	if err != nil {
		return err
	}
	p.change(func() { p.network, p.address = pgconn.NetworkAddress(target.Host, target.Port) })
	return nil
}

func (p *Proxy) change(fn func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	fn()
	p.changed.Broadcast()
}

// drop needs p.mu.
func (p *Proxy) drop(l *link) {
	l.client.Close()
	l.server.Close()
	delete(p.links, l)
}

func (p *Proxy) connect(client net.Conn) {
	var network, address string
	p.change(func() { network, address = p.network, p.address })
	server, err := net.DialTimeout(network, address, waitTimeout)
	if err != nil {
		client.Close()
		return
	}
	l := &link{client: client, server: server}
	p.change(func() {
		p.links[l] = true
		if p.cut {
			p.drop(l)
		}
	})
	p.running.Go(func() { p.forward(l, client, server, &p.requests) })
	p.forward(l, server, client, &p.replies)
}

// forward carries one direction of l. The close travels as a last, empty packet, so that it
// is held like any other.
func (p *Proxy) forward(l *link, from, to net.Conn, way *direction) {
	type packet struct {
		data []byte
		due  time.Time
	}
	inFlight := make(chan packet, 256)
	p.running.Go(func() {
		defer close(inFlight)
		buf := make([]byte, 64<<10)
		for backlog := false; ; {
			n, err := from.Read(buf)
			for rest := bytes.Clone(buf[:n]); len(rest) > 0; {
				data := rest[:p.pace(way, len(rest), backlog)]
				rest = rest[len(data):]
				backlog = len(rest) > 0 || n == len(buf)
				due := time.Now()
				p.mu.Lock()
				if from != l.client {
					due = due.Add(p.delay)
				} else if len(l.sent) < searchableBytes {
					l.sent = append(l.sent, data...)
				}
				p.mu.Unlock()
				inFlight <- packet{data, due}
			}
			if err != nil {
				inFlight <- packet{}
				return
			}
		}
	})
	for packet := range inFlight {
		time.Sleep(time.Until(packet.due))
		p.mu.Lock()
		for p.links[l] && (l.held || way.held) {
			p.changed.Wait()
		}
		p.mu.Unlock()
		_, _ = to.Write(packet.data) // the other direction's read sees the same failure
	}
	p.change(func() { p.drop(l) })
}

// pace waits until some of n bytes have passed under the limit, and returns how many. A backlog makes up
// for sleeps that a busy machine has stretched.
func (p *Proxy) pace(way *direction, n int, backlog bool) int {
	p.mu.Lock()
	if p.bitsPerSecond > 0 {
		n = min(n, max(p.bitsPerSecond/8/100, 1))
		if now := time.Now(); way.freeAt.Before(now) && (!backlog || now.Sub(way.freeAt) > time.Second) {
			way.freeAt = now
		}
		way.freeAt = way.freeAt.Add(time.Duration(8*n) * time.Second / time.Duration(p.bitsPerSecond))
	}
	freeAt := way.freeAt
	p.mu.Unlock()
	time.Sleep(time.Until(freeAt))
	return n
}
