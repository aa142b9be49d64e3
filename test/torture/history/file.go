package history

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"
)

const extension = ".jsonl"

// Log is one process's part of a history. It is safe for concurrent use.
type Log struct {
	file    *os.File
	process int64
	serial  atomic.Int64
}

// Create starts the log of a process, whose number is its own within dir.
func Create(dir string, process int64) (*Log, error) {
	path := filepath.Join(dir, fmt.Sprint(process, extension))
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
	return &Log{file: file, process: process}, err
}

// Close closes the log's file.
func (l *Log) Close() error { return l.file.Close() }

// Serial returns a number that no other call in the run does.
func (l *Log) Serial() int64 { return l.process*1e8 + l.serial.Add(1) }

// Add stamps e and hands it to the kernel, where SIGKILL can't reach it. If that fails the process
// exits, since a panic in a handler would be recovered and the gap would pass for a lost job.
func (l *Log) Add(e Event) {
	e.At, e.Process = Now(), l.process
	if err := json.NewEncoder(l.file).Encode(e); err != nil {
		fmt.Fprintln(os.Stderr, "write the history:", err)
		os.Exit(1)
	}
}

// Read gives visit every event in dir, one process after another.
func Read(dir string, visit func(Event)) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != extension {
			continue
		}
		if err := readFile(filepath.Join(dir, entry.Name()), visit); err != nil {
			return err
		}
	}
	return nil
}

// readFile drops a last line that has no end: its writer was killed before it could act on it.
func readFile(path string, visit func(Event)) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	lines := bufio.NewReader(file)
	for n := 1; ; n++ {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		var e Event
		if err := json.Unmarshal(line, &e); err != nil {
			return fmt.Errorf("%s:%d: %w", path, n, err)
		}
		visit(e)
	}
}
