package test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheRootLinksOnlyPgxAndTheCronParser(t *testing.T) {
	t.Parallel()
	modules := func(packages ...string) []string {
		listed := goCommand(t, append([]string{"list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}"}, packages...)...)
		return slices.Compact(slices.Sorted(strings.FieldsSeq(listed)))
	}
	allowed := append(modules("github.com/jackc/pgx/v5/pgxpool"), "github.com/netresearch/go-cron", "github.com/pgwork/pgwork")
	assert.ElementsMatch(t, allowed, modules("."))
	assert.NotContains(t, strings.Fields(goCommand(t, "list", "-deps", ".")), "testing")
}

// What the root go.mod requires, even for a test, is in the module graph of every program that uses pgwork.
func TestGoModRequiresNoServersOrDrivers(t *testing.T) {
	t.Parallel()
	goMod := readPage(t, "go.mod")
	for _, name := range []string{"chromedp", "docker", "moby", "prometheus", "redis", "riverqueue", "testcontainers"} {
		assert.False(t, strings.Contains(goMod, name), "go.mod requires %s: move what imports it into a module of its own", name)
	}
}

func TestGoModReplacesNothing(t *testing.T) {
	t.Parallel()
	assert.NotRegexp(t, `(?m)^\s*replace\b`, readPage(t, "go.mod"), "go install refuses a module with a replace")
}
