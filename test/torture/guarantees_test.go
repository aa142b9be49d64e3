package torture

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/test/torture/check"
)

func TestGuaranteesCitesWhatExists(t *testing.T) {
	project := os.DirFS("../..")
	declared, declaration := map[string]bool{}, regexp.MustCompile(`(?m)^func (Test\w+)\(`)
	require.NoError(t, fs.WalkDir(project, ".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, "_test.go") {
			return err
		}
		source, err := fs.ReadFile(project, path)
		for _, match := range declaration.FindAllSubmatch(source, -1) {
			declared[string(match[1])] = true
		}
		return err
	}))
	text, err := fs.ReadFile(project, "docs/guarantees.md")
	require.NoError(t, err)
	page := string(text)

	cited := regexp.MustCompile(`\bTest[A-Z]\w+`).FindAllString(page, -1)
	require.NotEmpty(t, cited)
	for _, name := range cited {
		assert.True(t, declared[name], "there is no %s", name)
	}
	for _, finding := range check.New().Report().Findings {
		assert.True(t, strings.Contains(page, "`"+finding.Rule+"`"), "the rule %s is not described", finding.Rule)
	}
	for _, kind := range faultKinds {
		assert.True(t, strings.Contains(page, "`"+kind.name+"`"), "the fault %s is not described", kind.name)
	}
}
