// Bench runs pgwork beside River and graphile-worker, taking turns on one durable PostgreSQL
// server, and reports medians, ratios and targets. README.md gives the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"regexp"
	"runtime"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork/internal/pgtest"
)

// serverSettings keep checkpoints between trials. Durability stays at PostgreSQL's defaults.
var serverSettings = []string{
	"shared_buffers=1GB", "min_wal_size=2GB", "max_wal_size=16GB", "checkpoint_timeout=1h",
	"shared_preload_libraries=pg_stat_statements",
}

type config struct {
	scenarios  []scenario
	systems    []system
	rounds     int
	scale      float64
	limit      time.Duration
	profiles   string
	statements bool
	out        string
	revisions  []string // of pgwork, to run beside the working tree
	progress   *log.Logger
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	var err error
	if os.Getenv(agentEnv) != "" {
		err = serveAgent(ctx)
	} else {
		err = run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	}
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	cfg, err := parseFlags(args, stderr)
	if err != nil {
		return err
	}
	builds, err := os.MkdirTemp("", "pgwork-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(builds)
	if err := cfg.addRevisions(ctx, builds); err != nil {
		return err
	}
	track := "pg_stat_statements.track=none"
	if cfg.statements {
		track = "pg_stat_statements.track=all"
	}
	server, err := pgtest.Start(ctx, pgtest.Config{Durable: true, Settings: append([]string{track}, serverSettings...)})
	if err != nil {
		return err
	}
	defer server.Close()
	environment, err := warmServer(ctx, server.URL, cfg.scale)
	if err != nil {
		return err
	}
	measured, failures := runTrials(ctx, cfg, server)
	r := newReport(cfg, environment, measured)
	return errors.Join(failures, r.writeText(stdout), r.save(cfg.out))
}

// warmServer stocks the server with WAL files, as one in service is, so that whoever runs first
// doesn't pay for making them. It returns a description of the server and the machine.
func warmServer(ctx context.Context, dbURL string, scale float64) (string, error) {
	conn, err := pgx.Connect(ctx, dbURL)
	if err != nil {
		return "", err
	}
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, "select pg_create_restore_point('warm'), pg_switch_wal() from generate_series(1, $1::int)", int(64*min(scale, 1)))
	if err != nil {
		return "", err
	}
	var server string
	err = conn.QueryRow(ctx, `select format('PostgreSQL %s with fsync %s and synchronous_commit %s',
		split_part(current_setting('server_version'), ' ', 1), current_setting('fsync'), current_setting('synchronous_commit'))`).Scan(&server)
	return fmt.Sprintf("%s; %s; %s/%s, %d cores shared by clients and server",
		server, runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU()), err
}

// runTrials goes on after a failure, and returns what it has when interrupted.
func runTrials(ctx context.Context, cfg *config, server *pgtest.Server) (measured results, failures error) {
	measured = results{}
	for round := range cfg.rounds {
		for _, sc := range cfg.scenarios {
			for turn := range sc.turns() * len(cfg.systems) {
				sys := cfg.systems[(round+turn)%len(cfg.systems)]
				if !sys.isPgwork() && !slices.Contains(sc.peers, sys.library) {
					continue
				}
				start := time.Now()
				s, err := runTrial(ctx, cfg, server, sc, sys)
				if ctx.Err() != nil {
					return measured, errors.Join(failures, context.Cause(ctx))
				}
				outcome := s.describe(sc.rows)
				switch {
				case errors.Is(err, errOtherSchema):
					outcome = "not run: " + err.Error()
				case err != nil:
					outcome = "failed: " + err.Error()
					failures = errors.Join(failures, fmt.Errorf("%s, %s: %w", sc.name, sys.name, err))
				default:
					measured.add(sc.name, sys.name, s)
				}
				cfg.progress.Printf("%-16s %-17s %5.1fs  %s", sc.name, sys.name, time.Since(start).Seconds(), outcome)
			}
		}
	}
	return measured, failures
}

func parseFlags(args []string, stderr io.Writer) (*config, error) {
	cfg := &config{progress: log.New(stderr, "", 0)}
	var scenarioPattern, systemPattern regexp.Regexp
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.TextVar(&scenarioPattern, "run", regexp.MustCompile(""), "run the scenarios that match this `regexp`")
	flags.TextVar(&systemPattern, "systems", regexp.MustCompile(""), "run the systems that match this `regexp`")
	flags.IntVar(&cfg.rounds, "rounds", 1, "how often to run everything")
	flags.Float64Var(&cfg.scale, "scale", 1, "multiply the numbers of jobs by this")
	flags.DurationVar(&cfg.limit, "cap", 10*time.Second, "stop a run after this long and report its rate so far")
	flags.StringVar(&cfg.profiles, "cpuprofile", "", "write CPU profiles of pgwork's processes into this `directory`")
	flags.BoolVar(&cfg.statements, "statements", false, "print each run's costliest statements, at some cost in speed")
	flags.StringVar(&cfg.out, "out", "", "write results.md, results.json and results.svg into this `directory`")
	flags.Func("against", "also run pgwork as of this git `revision`; may be repeated", func(revision string) error {
		cfg.revisions = append(cfg.revisions, revision)
		return nil
	})
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if flags.NArg() > 0 {
		return nil, fmt.Errorf("unexpected argument %q: choose scenarios with -run", flags.Arg(0))
	}
	if cfg.rounds < 1 || cfg.scale <= 0 || cfg.limit <= 0 {
		return nil, errors.New("-rounds, -scale and -cap must be positive")
	}
	var err error
	if cfg.scenarios, err = choose("-run", &scenarioPattern, scenarios, func(s scenario) string { return s.name }); err != nil {
		return nil, err
	}
	if cfg.systems, err = choose("-systems", &systemPattern, systems, func(s system) string { return s.name }); err != nil {
		return nil, err
	}
	for _, dir := range []string{cfg.profiles, cfg.out} {
		if dir != "" {
			err = errors.Join(err, os.MkdirAll(dir, 0o755))
		}
	}
	return cfg, err
}

func choose[T any](flagName string, pattern *regexp.Regexp, all []T, name func(T) string) (chosen []T, err error) {
	var names []string
	for _, candidate := range all {
		names = append(names, name(candidate))
		if pattern.MatchString(name(candidate)) {
			chosen = append(chosen, candidate)
		}
	}
	if len(chosen) == 0 {
		return nil, fmt.Errorf("%s %q matches none of %v", flagName, pattern, names)
	}
	return chosen, nil
}
