package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/pgwork/pgwork/internal/pgtest"
)

// A redisServer is a throwaway Redis that flushes each write before it answers. With a laxer
// appendfsync, Redis can lose an event whose job has already succeeded.
type redisServer struct {
	dir   string
	shell *exec.Cmd
	leash io.Closer // closing it kills Redis, and so does the end of this process
}

func (s *redisServer) socket() string { return filepath.Join(s.dir, "socket") }

func connect(socket string) *redis.Client {
	return redis.NewClient(&redis.Options{Network: "unix", Addr: socket})
}

func (s *redisServer) start(ctx context.Context) error {
	program, err := pgtest.Program("redis-server")
	if err != nil {
		return err
	}
	_ = os.Remove(s.socket()) // left by a killed server, if there was one
	s.shell = exec.Command("sh", "-c", `"$@" & read _; kill -9 $!; wait`, "sh", program,
		"--port", "0", "--unixsocket", s.socket(), "--dir", s.dir, "--appendonly", "yes", "--appendfsync", "always", "--save", "")
	if s.leash, err = s.shell.StdinPipe(); err != nil {
		return err
	}
	if err := s.shell.Start(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	client := connect(s.socket())
	defer client.Close()
	for ctx.Err() == nil {
		if _, err := os.Stat(s.socket()); err == nil && client.Ping(ctx).Err() == nil {
			return nil
		}
		time.Sleep(10 * time.Millisecond)
	}
	s.kill()
	return fmt.Errorf("redis-server did not start: %w", ctx.Err())
}

func (s *redisServer) kill() {
	s.leash.Close()
	_ = s.shell.Wait() // the shell's status says nothing about Redis
}
