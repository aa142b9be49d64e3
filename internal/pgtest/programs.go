package pgtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// toolsDir is where scripts/need installs from conda-forge. Root's lies outside its home
// because servers don't run as root.
func toolsDir() string {
	if dir := os.Getenv("PGWORK_TOOLS"); dir != "" {
		return dir
	}
	if os.Geteuid() == 0 {
		return "/var/cache/pgwork"
	}
	return filepath.Join(os.Getenv("HOME"), ".cache", "pgwork")
}

// Program returns the path of node, pgbouncer, redis-server or chromium: the one that make
// installed, else the one on PATH or in /usr/sbin. Its error says how to install it.
func Program(name string) (string, error) {
	for _, path := range []string{filepath.Join(toolsDir(), name, "bin", name), name, "/usr/sbin/" + name} {
		if found, err := exec.LookPath(path); err == nil {
			return found, nil
		}
	}
	return "", fmt.Errorf("%s is not installed: run scripts/need %[1]s", name)
}

// findPostgres returns a directory of server binaries. Those in PGWORK_PG_BIN are passed over
// only for lack of pgvector.
func findPostgres(ctx context.Context, vector bool) (string, error) {
	var candidates []string
	if dir := os.Getenv("PGWORK_PG_BIN"); dir != "" {
		initdb, err := exec.LookPath(filepath.Join(dir, "initdb"))
		if err != nil {
			return "", fmt.Errorf("PGWORK_PG_BIN: %w", err)
		}
		candidates = append(candidates, initdb)
	}
	if initdb, err := exec.LookPath("initdb"); err == nil {
		candidates = append(candidates, initdb)
	}
	for _, pattern := range []string{"/usr/lib/postgresql/[1-9]?", filepath.Join(toolsDir(), "postgresql-*")} {
		versions, _ := filepath.Glob(filepath.Join(pattern, "bin", "initdb"))
		slices.Reverse(versions) // newest first
		candidates = append(candidates, versions...)
	}
	for _, initdb := range candidates {
		// A link on PATH need not have the other programs beside it.
		initdb, err := filepath.EvalSymlinks(initdb)
		if err != nil {
			return "", err
		}
		bin, err := filepath.Abs(filepath.Dir(initdb))
		if err == nil && (!vector || hasVector(ctx, bin)) {
			return bin, nil
		}
	}
	if vector {
		return "", errors.New("no PostgreSQL with pgvector is installed: run scripts/need pgvector")
	}
	return "", errors.New("PostgreSQL is not installed: run scripts/need postgresql")
}

func hasVector(ctx context.Context, bin string) bool {
	share, err := exec.CommandContext(ctx, filepath.Join(bin, "pg_config"), "--sharedir").Output()
	if err != nil {
		return false
	}
	_, err = os.Stat(filepath.Join(strings.TrimSpace(string(share)), "extension", "vector.control"))
	return err == nil
}
