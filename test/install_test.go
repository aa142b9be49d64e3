//go:build install

package test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/internal/pgtest"
)

// TestInstall compiles everything afresh, so "make test-install" runs it and "make test" doesn't.
func TestInstall(t *testing.T) {
	program := filepath.Join(t.TempDir(), "main.go")
	require.NoError(t, os.WriteFile(program, []byte(fencedBlocks(readPage(t, "README.md"), "go")[0].code), 0o600))
	cmd := exec.CommandContext(t.Context(), "scripts/check-install", program)
	cmd.Env = append(os.Environ(), "DATABASE_URL="+pgtest.Database(t))
	cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
	require.NoError(t, cmd.Run())
}
