package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"

	"github.com/pgwork/pgwork/internal/pgtest"
)

// A child is the benchmark's end of an agent.
type child struct {
	cmd      *exec.Cmd
	in       io.WriteCloser
	out      *json.Decoder
	profiled bool
}

// startChild returns once the agent has loaded its library and reached the database.
func startChild(ctx context.Context, sys system, s setup) (*child, error) {
	program, err := os.Executable()
	var args []string
	switch {
	case sys.isRevision():
		program, err = sys.program, nil
	case sys.library == "graphile":
		program, err = pgtest.Program("node")
		args = []string{"graphile/agent.mjs"}
	}
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), agentEnv+"=1", "NODE_ENV=production", "NO_LOG_SUCCESS=1")
	cmd.Stderr = os.Stderr
	in, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	c := &child{cmd: cmd, in: in, out: json.NewDecoder(out), profiled: s.Profile != ""}
	if _, err := call(c, s); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func call[M setup | request](c *child, message M) (answer reply, err error) {
	if err = json.NewEncoder(c.in).Encode(message); err == nil {
		err = c.out.Decode(&answer)
	}
	if err != nil {
		return answer, fmt.Errorf("an agent stopped answering: %w", err)
	}
	return answer, nil
}

// peakMegabytes is the most memory that the agent has had resident. Only Linux tells.
func (c *child) peakMegabytes() (float64, bool) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", c.cmd.Process.Pid))
	_, line, _ := strings.Cut(string(status), "VmHWM:")
	var kibibytes float64
	_, err := fmt.Sscan(line, &kibibytes)
	return kibibytes * 1024 / 1e6, err == nil
}

// close ends the agent with no chance to give anything back. It may be called again.
func (c *child) close() {
	c.in.Close()
	if !c.profiled {
		_ = c.cmd.Process.Kill()
	}
	_ = c.cmd.Wait()
}
