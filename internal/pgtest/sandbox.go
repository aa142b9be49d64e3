package pgtest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"
)

// waitTimeout bounds every wait for a server, generously enough for a loaded machine.
const waitTimeout = 2 * time.Minute

// nobody is the user and group that servers run as when we are root, which they refuse to be.
const nobody = 65534

// Clean-up is left to shells that each wait for the end of a pipe from this process. The kernel
// closes that pipe even after a panic or a SIGKILL.
const (
	// $0 is the directory to remove.
	cleanerScript = `read _; rm -rf "$0"`
	// $0 is the signal that stops the program in "$@". Standard output closes when it has ended.
	supervisorScript = `exec 4<&0
"$@" >>log 2>&1 4<&- & program=$!
{ read _ <&4; kill -s "$0" $program; } >/dev/null & watcher=$!
wait $program
kill $watcher`
)

// A sandbox is a temporary directory to run programs in. It is removed once remove has been called,
// or this process has ended, and those programs have all ended too.
type sandbox struct {
	dir     string
	cleaner *exec.Cmd
	inUse   *os.File // the write end of the cleaner's input, which every program inherits
}

func newSandbox() (*sandbox, error) {
	dir, err := os.MkdirTemp("", "pgtest-")
	if err != nil {
		return nil, err
	}
	released, inUse, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, os.Remove(dir))
	}
	defer released.Close()
	cleaner := exec.Command("sh", "-c", cleanerScript, dir)
	cleaner.Stdin = released
	cleaner.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // out of Ctrl-C's reach
	if err := cleaner.Start(); err != nil {
		return nil, errors.Join(err, inUse.Close(), os.Remove(dir))
	}
	box := &sandbox{dir: dir, cleaner: cleaner, inUse: inUse}
	if err := chownToServerUser(dir); err != nil {
		return nil, errors.Join(err, box.remove())
	}
	return box, nil
}

// chownToServerUser gives path to the user that programs run as.
func chownToServerUser(path string) error {
	if os.Geteuid() != 0 {
		return nil
	}
	return os.Chown(path, nobody, nobody)
}

func (b *sandbox) remove() error {
	return errors.Join(b.inUse.Close(), b.cleaner.Wait())
}

func (b *sandbox) log() string {
	text, _ := os.ReadFile(filepath.Join(b.dir, "log")) // absent until something has been served
	return string(text)
}

func (b *sandbox) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = b.dir
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + b.dir, "LC_ALL=C"}
	cmd.ExtraFiles = []*os.File{b.inUse}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if os.Geteuid() == 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return cmd
}

func (b *sandbox) run(ctx context.Context, program string, args ...string) error {
	if out, err := b.command(ctx, program, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", program, err, out)
	}
	return nil
}

// A daemon is a server under its supervisor. It needs no goroutine, so leak checks don't see it.
type daemon struct {
	supervisor *exec.Cmd
	stdin      io.Closer // closing it stops the server
}

// serve starts a program that stopSignal ends, and returns when dbURL answers.
func (b *sandbox) serve(ctx context.Context, dbURL, stopSignal string, argv ...string) (*daemon, error) {
	ended, running, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer ended.Close()
	cmd := b.command(context.WithoutCancel(ctx), "sh", append([]string{"-c", supervisorScript, stopSignal}, argv...)...)
	cmd.Stdout = running
	stdin, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	running.Close()
	if err != nil {
		return nil, err
	}
	d := &daemon{supervisor: cmd, stdin: stdin}

	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	for {
		err := execSQL(ctx, dbURL, "select")
		if err == nil {
			return d, nil
		}
		if ctx.Err() != nil || closesWithin(ended, 10*time.Millisecond) {
			d.stop()
			return nil, fmt.Errorf("%s did not start: %w\n%s", argv[0], err, b.log())
		}
	}
}

func closesWithin(pipe *os.File, d time.Duration) bool {
	_ = pipe.SetReadDeadline(time.Now().Add(d)) // pipes always take deadlines
	_, err := pipe.Read(make([]byte, 1))
	return errors.Is(err, io.EOF)
}

func (d *daemon) stop() {
	d.stdin.Close()
	_ = d.supervisor.Wait() // its status is that of its last kill, which may have found nobody
}

// freePort picks below the ephemeral range, so that no outgoing connection takes the port
// while its server is down.
func freePort() (port string, err error) {
	for range 100 {
		port = strconv.Itoa(10000 + rand.IntN(22000))
		var listener net.Listener
		if listener, err = net.Listen("tcp", "127.0.0.1:"+port); err == nil {
			return port, listener.Close()
		}
	}
	return "", err
}
