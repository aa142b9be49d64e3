package pgtest

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

func dockerAnswers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	return exec.CommandContext(ctx, "docker", "version").Run() == nil
}

// startContainer runs the program in ./container, which keeps Docker's modules out of this package.
func startContainer(ctx context.Context) (*Server, error) {
	dir, err := exec.CommandContext(ctx, "go", "list", "-f", "{{.Dir}}/container", "github.com/pgwork/pgwork/internal/pgtest").Output()
	if err != nil {
		return nil, fmt.Errorf("find the source of package pgtest: %w", err)
	}
	server, err := startProvider(ctx, exec.Command("go", "-C", strings.TrimSpace(string(dir)), "run", ".", "-c", maxConnections))
	if err != nil {
		return nil, fmt.Errorf("start a PostgreSQL container: %w", err)
	}
	return server, nil
}

// startProvider starts a program that prints a server's URL on a line, and keeps the server until
// its standard input ends.
func startProvider(ctx context.Context, cmd *exec.Cmd) (*Server, error) {
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // out of Ctrl-C's reach
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	stop := func() error { return errors.Join(stdin.Close(), cmd.Wait()) }
	defer context.AfterFunc(ctx, func() { _ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) })()
	dbURL, err := bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		return nil, errors.Join(errors.New("no URL was printed"), ctx.Err(), stop())
	}
	return &Server{URL: strings.TrimSpace(dbURL), close: stop}, nil
}
