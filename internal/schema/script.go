// Package schema turns schema.sql and the files that it includes into one script, and runs that.
package schema

import (
	"fmt"
	"io/fs"
	"path"
	"strings"

	"github.com/pgwork/pgwork/internal/store"
)

// Current is this release. The root package, which holds the files, sets it as it is initialized.
var Current Release

// Release is a version of the schema, and the way to it from every earlier one.
type Release struct {
	// Version is one more than the number of migrations.
	Version    int
	statements string
	// repairs are those of the statements that mend a [store.Damage]. They lock no table.
	repairs string
}

// Load reads a release from its files, which start at schema.sql.
func Load(files fs.FS) (r Release, err error) {
	text, err := fs.ReadFile(files, "schema.sql")
	if err != nil {
		return r, err
	}
	var b strings.Builder
	r.Version = 1
	for line := range strings.Lines(string(text)) {
		name, include := strings.CutPrefix(strings.TrimSpace(line), `\ir `)
		if include {
			included, err := fs.ReadFile(files, name)
			if err != nil {
				return r, err
			}
			fmt.Fprintf(&b, "\n-- %s\n\n%s\n", name, included)
			if path.Dir(name) == "migrations" {
				r.Version++
			} else if name == "sql/rename.sql" || name == "sql/grants.sql" {
				r.repairs += string(included)
			}
		} else if !strings.HasPrefix(line, `\`) { // psql's other commands only see to the transaction
			b.WriteString(line)
		}
	}
	r.statements = b.String()
	return r, nil
}

// Script returns SQL that brings a schema to this release from any earlier state. It is a single
// statement, so that whatever runs it, workers see all of it or none.
func (r Release) Script(schema store.Schema) string {
	name := strings.NewReplacer(`\`, `\\`, `'`, `''`, `$`, `\x24`).Replace(string(schema))
	return "do $pgwork$ begin\nperform pg_catalog.set_config('pgwork.install_schema', E'" + name + "', true);\n\n" +
		r.statements + "\nend $pgwork$;\n"
}
