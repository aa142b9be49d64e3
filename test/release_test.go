package test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/internal/schema"
)

// Other releases than this one, for the tests of upgrades: the last, and made-up later ones.

// lastReleaseCommit is where the schema's previous version was released.
const lastReleaseCommit = "c304e8e"

// lastRelease is testdata/lastrelease, built from that commit.
type lastRelease struct{ program string }

func buildLastRelease(t testing.TB) lastRelease {
	t.Helper()
	dir := t.TempDir()
	out, err := exec.Command("bash", "-c", `set -eo pipefail
		git archive "$0" | tar -x -C "$1"
		cp -r test/testdata/lastrelease "$1"
		go -C "$1" build -trimpath -buildvcs=false -o program ./lastrelease`, lastReleaseCommit, dir).CombinedOutput()
	require.NoError(t, err, "this needs the project's history: %s", out)
	return lastRelease{filepath.Join(dir, "program")}
}

type oldProcess struct {
	t      testing.TB
	cmd    *exec.Cmd
	stdin  io.Closer
	stdout *bufio.Reader
	log    syncBuffer
}

// start returns once the program has said that it has started.
func (r lastRelease) start(t testing.TB, args ...string) *oldProcess {
	t.Helper()
	p := &oldProcess{t: t, cmd: exec.CommandContext(t.Context(), r.program, args...)}
	p.cmd.Stderr = &p.log
	stdout, err := p.cmd.StdoutPipe()
	require.NoError(t, err)
	p.stdout = bufio.NewReader(stdout)
	p.stdin, err = p.cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, p.cmd.Start())
	t.Cleanup(func() { _ = p.cmd.Wait() }) // the test's context has killed it
	line, _ := p.stdout.ReadString('\n')
	require.Equal(t, "started\n", line, "%s", &p.log)
	return p
}

// stop returns the rest of what the program prints. None of its calls may have failed.
func (p *oldProcess) stop() string {
	p.t.Helper()
	require.NoError(p.t, p.stdin.Close())
	rest, err := io.ReadAll(p.stdout)
	require.NoError(p.t, err)
	require.NoError(p.t, p.cmd.Wait(), "%s", &p.log)
	require.NotContains(p.t, p.log.String(), "SQLSTATE")
	return string(rest)
}

// A release is schema.sql and its files, in a directory.
type release struct {
	schema.Release
	dir string
}

func thisRelease() release { return release{schema.Current, "."} }

// trialRelease is this release with one more version for each of the changes. Each version also adds
// a column to the job table, so its migration fails if it runs twice.
func trialRelease(t testing.TB, oldestClient int, changes ...string) release {
	t.Helper()
	dir := t.TempDir()
	for _, sub := range []string{"sql", "migrations"} {
		require.NoError(t, os.CopyFS(filepath.Join(dir, sub), os.DirFS(sub)))
	}
	text, err := os.ReadFile("schema.sql")
	require.NoError(t, err)
	var includes, columns string
	for i, change := range changes {
		name, column := fmt.Sprintf("migrations/trial_%d.sql", i), fmt.Sprintf("trial_%d integer not null default %[1]d", i)
		includes, columns = includes+`\ir `+name+"\n", columns+", "+column
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), fmt.Appendf(nil,
			"call add_migration(%d, '{job}', $$ alter table job add %s; %s $$);", oldestClient, column, change), 0o600))
	}
	script := string(text)
	for before, added := range map[string]string{"call run_migrations();": includes, ") with (fillfactor = 47)": columns} {
		require.Equal(t, 1, strings.Count(script, before), before)
		script = strings.Replace(script, before, added+before, 1)
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "schema.sql"), []byte(script), 0o600))
	loaded, err := schema.Load(os.DirFS(dir))
	require.NoError(t, err)
	return release{loaded, dir}
}

// roads are the ways in which users install a release.
var roads = map[string]func(t testing.TB, r release, pool *pgxpool.Pool) error{
	"Migrate": func(t testing.TB, r release, pool *pgxpool.Pool) error { return r.Migrate(t.Context(), pool, "pgwork") },
	"psql -f": func(t testing.TB, r release, pool *pgxpool.Pool) error {
		return psql(t, pool, "", "-f", filepath.Join(r.dir, "schema.sql"))
	},
	"psql -1 -f": func(t testing.TB, r release, pool *pgxpool.Pool) error {
		return psql(t, pool, "", "-1", "-f", filepath.Join(r.dir, "schema.sql"))
	},
	"printed script": func(t testing.TB, r release, pool *pgxpool.Pool) error { return psql(t, pool, r.Script("pgwork")) },
}

// psql returns as an error anything that it prints, since it may go on after one.
func psql(t testing.TB, pool *pgxpool.Pool, stdin string, args ...string) error {
	var bin string
	require.NoError(t, pool.QueryRow(t.Context(), `select setting from pg_config where name = 'BINDIR'`).Scan(&bin))
	path, err := exec.LookPath(filepath.Join(bin, "psql"))
	if err != nil {
		path = "psql"
	}
	cmd := exec.CommandContext(t.Context(), path, append(args, "-X", "-q", "--dbname="+pool.Config().ConnString())...)
	cmd.Stdin = strings.NewReader(stdin)
	if out, err := cmd.CombinedOutput(); err != nil || len(out) > 0 {
		return fmt.Errorf("psql: %v: %s", err, out) //nolint:errorlint // it may be nil
	}
	return nil
}
