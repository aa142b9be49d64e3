// Command torture attacks the queue and checks its history. docs/guarantees.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/pgwork/pgwork/test/torture"
	"github.com/pgwork/pgwork/test/torture/check"
	"github.com/pgwork/pgwork/test/torture/soak"
)

var (
	seed    = flag.Uint64("seed", rand.Uint64N(1e6), "fixes the faults and the mix of jobs; random unless given")
	jobs    = flag.Int("jobs", 500_000, "commit at least this many jobs")
	faults  = flag.Int("faults", 500, "inject this many faults")
	keep    = flag.Bool("keep", false, "keep the history of a run that passes too")
	recheck = flag.String("check", "", "only judge the history in this `directory`")
	mutants = flag.String("mutants", "", "run the broken builds that match this `pattern` (. for all), each of which must be caught")
	soaking = flag.Bool("soak", false, "run a steady load with no faults, and judge what grows")
	soakFor = flag.Duration("for", 30*time.Minute, "how long -soak runs")
)

func main() {
	torture.RunIfChild()
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
	fmt.Println("PASS")
}

func run(ctx context.Context) error {
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q: see -help", flag.Arg(0))
	case *jobs < 1 || *faults < 0 || *soakFor < time.Minute:
		return errors.New("-jobs must be at least 1, -faults at least 0, and -for at least 1m")
	case *soaking:
		return runSoak(ctx)
	case *mutants != "":
		return runMutants(ctx)
	case *recheck != "":
		report, err := torture.Judge(*recheck)
		if err != nil {
			return err
		}
		return verdict(report)
	default:
		fmt.Printf("seed %d: %d jobs, %d faults\n", *seed, *jobs, *faults)
		return runOnce(ctx, torture.Config{Seed: *seed, Jobs: *jobs, Mixed: 1000 + *jobs/20, Faults: *faults}, verdict)
	}
}

// runOnce keeps the history of a run that fails.
func runOnce(ctx context.Context, cfg torture.Config, judge func(check.Report) error) (err error) {
	if cfg.Dir, err = os.MkdirTemp("", "torture-"); err != nil {
		return err
	}
	cfg.Progress = os.Stdout
	began := time.Now()
	report, err := torture.Run(ctx, cfg)
	if err == nil {
		fmt.Printf("ran and checked in %s\n", time.Since(began).Round(time.Second))
		err = judge(report)
	}
	if err != nil || *keep {
		fmt.Println("the history and the logs are in", cfg.Dir)
		return err
	}
	return os.RemoveAll(cfg.Dir)
}

func verdict(report check.Report) error {
	fmt.Printf("\n%s\n", report)
	if broken := report.Broken(); broken != nil {
		return fmt.Errorf("violated: %s", strings.Join(broken, ", "))
	} else if idle := report.Idle(); idle != nil {
		return fmt.Errorf("the run was too small to test: %s", strings.Join(idle, ", "))
	}
	return nil
}

func runMutants(ctx context.Context) error {
	pattern, err := regexp.Compile(*mutants)
	if err != nil {
		return fmt.Errorf("-mutants: %w", err)
	}
	chosen := slices.DeleteFunc(slices.Clone(torture.Mutants), func(m torture.Mutant) bool { return !pattern.MatchString(m.Name) })
	if len(chosen) == 0 {
		return fmt.Errorf("no mutant matches %q", *mutants)
	}
	for _, m := range chosen {
		if err = errors.Join(err, catch(ctx, m)); ctx.Err() != nil {
			break
		}
	}
	return err
}

// catch tries a few seeds, since some mistakes do harm only in a race that a short run may not have.
func catch(ctx context.Context, m torture.Mutant) (err error) {
	for try := range uint64(4) {
		cfg := torture.Config{Seed: *seed + try, Jobs: 5000, Mixed: 1500, Faults: m.Faults, Mutant: &m}
		fmt.Printf("\nseed %d: mutant %s\n", cfg.Seed, m.Name)
		err = runOnce(ctx, cfg, func(report check.Report) error {
			fmt.Println("violated:", strings.Join(report.Broken(), ", "))
			if !slices.Contains(report.Broken(), m.Rule) {
				return fmt.Errorf("the rule %q missed %s", m.Rule, m.Name)
			}
			return nil
		})
		if err == nil || ctx.Err() != nil {
			break
		}
	}
	return err
}

func runSoak(ctx context.Context) error {
	samples, err := soak.Run(ctx, *soakFor, os.Stdout)
	if err != nil {
		return err
	}
	if problems := soak.Judge(samples); problems != nil {
		return errors.New(strings.Join(problems, "; "))
	}
	return nil
}
