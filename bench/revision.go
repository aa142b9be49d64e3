package main

import (
	"archive/zip"
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// addRevisions builds this program as of each revision, under dir, and adds it to the systems.
func (cfg *config) addRevisions(ctx context.Context, dir string) error {
	for _, revision := range cfg.revisions {
		commit, err := output(ctx, "", "git", "rev-parse", "--verify", "--short", "--end-of-options", revision+"^{commit}")
		if err != nil {
			return fmt.Errorf("-against %s: %w", revision, err)
		}
		hash := string(bytes.TrimSpace(commit))
		sys := system{name: ours + "@" + hash, library: "pgwork", program: filepath.Join(dir, hash, "agent")}
		if slices.Contains(cfg.systems, sys) {
			continue
		}
		cfg.progress.Print("building ", sys.name)
		if err := buildAgent(ctx, hash, sys.program); err != nil {
			return fmt.Errorf("-against %s: %w", revision, err)
		}
		cfg.systems = append(cfg.systems, sys)
	}
	return nil
}

// buildAgent unpacks a commit into the directory of program, and builds its benchmark there.
func buildAgent(ctx context.Context, commit, program string) error {
	archive, err := output(ctx, "..", "git", "archive", "--format=zip", commit)
	if err != nil {
		return err
	}
	files, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	if err != nil {
		return err
	}
	source := filepath.Dir(program)
	if err := os.CopyFS(source, files); err != nil {
		return err
	}
	_, err = output(ctx, filepath.Join(source, "bench"), "go", "build", "-buildvcs=false", "-o", program)
	return err
}

// output runs a command in dir. Its error includes what the command wrote to standard error.
func output(ctx context.Context, dir, name string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir, cmd.Stderr, cmd.Env = dir, &stderr, append(os.Environ(), "GOWORK=off")
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w: %s", name, args[0], err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}
