package torture

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/test/torture/history"
)

// A node stands for a machine: one process at a time, behind a network of its own.
type node struct {
	name   string // also its application_name
	config childConfig
	proxy  *pgtest.Proxy
	link   link // when no fault has changed it

	busy    sync.Mutex // held for the length of a fault; guards process
	process *process
}

// link is the speed of a node's network. The zero value adds no limit.
type link struct {
	delay         time.Duration
	bitsPerSecond int
}

func (n *node) setLink(l link) {
	n.proxy.Delay(l.delay)
	n.proxy.Limit(l.bitsPerSecond)
}

type process struct {
	*os.Process
	doomed atomic.Bool
	ended  chan struct{}
}

// start gives n a new process, whose output goes beside its history.
func (c *coordinator) start(n *node) error {
	config := n.config
	config.Process = c.processes.Add(1)
	config.Seed = c.Seed<<20 + uint64(config.Process)
	text, err := json.Marshal(config)
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	output, err := os.Create(filepath.Join(c.Dir, fmt.Sprintf("%d-%s.log", config.Process, n.name)))
	if err != nil {
		return err
	}
	defer output.Close()
	cmd := exec.Command(self)
	cmd.Env = append(os.Environ(), configVariable+"="+string(text), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	cmd.Stderr = output
	// The kernel sends SIGHUP to an orphaned process group with a stopped member, so a frozen child ends with us.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if _, err := cmd.StdinPipe(); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	p := &process{Process: cmd.Process, ended: make(chan struct{})}
	n.process = p
	go func() {
		defer close(p.ended)
		if err := cmd.Wait(); !p.doomed.Load() || cmd.ProcessState.ExitCode() > 0 {
			c.log.Add(history.Event{Kind: history.Trouble, Text: fmt.Sprintf("%s ended with %v: see %s", n.name, err, output.Name())})
		}
	}()
	return nil
}

// signal ignores a process that has ended, which its waiter has reported.
func (p *process) signal(s syscall.Signal) { _ = p.Signal(s) }

// stop ends n's process with a signal, and reports one that hangs.
func (c *coordinator) stop(n *node, s syscall.Signal) {
	p := n.process
	if p == nil {
		return
	}
	p.doomed.Store(true)
	p.signal(s)
	select {
	case <-p.ended:
	case <-time.After(time.Minute):
		p.signal(syscall.SIGQUIT) // prints its goroutines, and exits with a status
		<-p.ended
	}
}
