package test

import (
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// manualScope is what a fragment of Go in the manual may use, unless its page declares the name.
var manualScope = map[string]string{
	"ctx":       "var ctx context.Context",
	"pool":      "var pool *pgxpool.Pool",
	"q":         "var q *pgwork.Queue",
	"tx":        "var tx pgx.Tx",
	"err":       "var err error",
	"Email":     "type Email struct{ To string }",
	"SendEmail": "var SendEmail pgwork.Task[Email]",
}

func TestTheManualsGoCompiles(t *testing.T) {
	t.Parallel()
	checker := newManualChecker(t)
	for _, page := range manualPages(t) {
		assert.NoError(t, checker.check(page, readPage(t, page)))
	}
	for _, wrong := range []string{"q.Enqueue(ctx, SendEmail)", "package main\nimport \"os\"", "var x int = SendEmail", "if {"} {
		assert.Error(t, checker.check("wrong.md", "```go\n"+wrong+"\n```\n"), wrong)
	}
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	t.Parallel()
	for _, page := range manualPages(t) {
		prose := regexp.MustCompile("(?s)```.*?```|`[^`\n]*`").ReplaceAllString(readPage(t, page), "")
		for _, link := range regexp.MustCompile(`\]\(([^):#]+)[)#]`).FindAllStringSubmatch(prose, -1) {
			_, err := os.Stat(filepath.Join(filepath.Dir(page), link[1]))
			assert.NoError(t, err, "a link in %s", page)
		}
	}
}

func manualPages(t *testing.T) []string {
	top, err1 := filepath.Glob("*.md")
	docs, err2 := filepath.Glob("docs/*.md")
	require.NoError(t, errors.Join(err1, err2))
	require.NotEmpty(t, docs)
	return append(top, docs...)
}

func readPage(t *testing.T, page string) string {
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

type fencedBlock struct {
	line int
	code string
}

func fencedBlocks(text, language string) (blocks []fencedBlock) {
	for _, at := range regexp.MustCompile("(?ms)^ *```"+language+"\n(.*?)^ *```").FindAllStringSubmatchIndex(text, -1) {
		blocks = append(blocks, fencedBlock{1 + strings.Count(text[:at[2]], "\n"), text[at[2]:at[3]]})
	}
	return blocks
}

func goCommand(t *testing.T, args ...string) string {
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	require.NoError(t, err, "go %v", args)
	return strings.TrimSpace(string(out))
}

// A manualChecker type-checks pages against the compiled packages, which spares it a link for each block.
type manualChecker struct {
	files    *token.FileSet
	importer types.Importer
	paths    map[string]string // by package name; the shortest path wins
}

func newManualChecker(t *testing.T) *manualChecker {
	c := &manualChecker{files: token.NewFileSet(), paths: map[string]string{}}
	for line := range strings.Lines(goCommand(t, "list", "-e", "-deps", "-f", "{{.Name}} {{.ImportPath}}", "std", "./...")) {
		name, path, _ := strings.Cut(strings.TrimSpace(line), " ")
		if strings.Contains(path, "internal") || strings.HasPrefix(path, "vendor/") || path == "runtime/trace" {
			continue
		}
		if known := c.paths[name]; known == "" || len(path) < len(known) {
			c.paths[name] = path
		}
	}
	c.paths["rand"] = "crypto/rand"
	compiled := map[string]string{}
	compile := func(module string, paths ...string) {
		for line := range strings.Lines(goCommand(t, append([]string{"-C", module, "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}"}, paths...)...)) {
			path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
			compiled[path] = file
		}
	}
	compile(".", "./crontab", "./dashboard", "./otelpgwork", "./pgworktest") // most of what is needed, in one call
	c.importer = importer.ForCompiler(c.files, "gc", func(path string) (io.ReadCloser, error) {
		if compiled[path] == "" {
			module := "."
			if strings.Contains(path, "prometheus") { // the root module doesn't require it
				module = "test/prometheus"
			}
			compile(module, path)
		}
		return os.Open(compiled[path])
	})
	return c
}

// check takes a block that starts with "package" as it stands. The page's other blocks, each either
// declarations or statements, form one package.
func (c *manualChecker) check(page, text string) error {
	var problems []error
	var fragments []*ast.File
	for _, block := range fencedBlocks(text, "go") {
		code := fmt.Sprintf("\n//line %s:%d\n%s", page, block.line, block.code)
		if file, err := c.parse(code); err == nil {
			problems = append(problems, c.typeCheck(false, file))
		} else if file, err := c.parse("package page" + code); err == nil {
			fragments = append(fragments, file)
		} else if file, err := c.parse("package page; func _() error {" + code + "return nil }"); err == nil {
			fragments = append(fragments, file)
		} else {
			problems = append(problems, err)
		}
	}
	declared, _ := (&types.Config{Error: func(error) {}}).Check("page", c.files, fragments, nil) // only for its names
	for name, declaration := range manualScope {
		if declared.Scope().Lookup(name) == nil {
			file, err := c.parse("package page;" + declaration)
			if err != nil {
				return err
			}
			fragments = append(fragments, file)
		}
	}
	for _, file := range fragments {
		c.addImports(file, declared.Scope())
	}
	return errors.Join(append(problems, c.typeCheck(true, fragments...))...)
}

func (c *manualChecker) parse(source string) (*ast.File, error) {
	return parser.ParseFile(c.files, "", source, parser.SkipObjectResolution)
}

// addImports imports whatever looks like a package, into a file that has no imports of its own.
func (c *manualChecker) addImports(file *ast.File, declared *types.Scope) {
	if len(file.Imports) > 0 {
		return
	}
	imports, seen := &ast.GenDecl{Tok: token.IMPORT}, map[string]bool{}
	ast.Inspect(file, func(node ast.Node) bool {
		if selector, ok := node.(*ast.SelectorExpr); ok {
			name := types.ExprString(selector.X)
			if path := c.paths[name]; path != "" && !seen[name] && declared.Lookup(name) == nil && manualScope[name] == "" {
				seen[name] = true
				imports.Specs = append(imports.Specs, &ast.ImportSpec{Path: &ast.BasicLit{ValuePos: file.Package, Kind: token.STRING, Value: strconv.Quote(path)}})
			}
		}
		return true
	})
	file.Decls = append([]ast.Decl{imports}, file.Decls...)
}

func (c *manualChecker) typeCheck(allowUnused bool, files ...*ast.File) error {
	var problems []error
	config := types.Config{Importer: c.importer, Error: func(err error) {
		if !allowUnused || !strings.Contains(err.Error(), "and not used") {
			problems = append(problems, err)
		}
	}}
	_, _ = config.Check("page", c.files, files, nil) // Error has heard of every problem
	return errors.Join(problems...)
}
