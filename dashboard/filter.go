package dashboard

import (
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

// filter is an admin.Filter and the parameters that made it.
type filter struct {
	admin.Filter
	Terms url.Values
}

// Action is where a change to the filter's jobs is posted.
func (f filter) Action() string { return address("change", f.Terms) }

// filterTerms holds, for each parameter, how it narrows a filter.
var filterTerms = map[string]func(f *admin.Filter, value string) error{
	"task":  func(f *admin.Filter, v string) error { f.Tasks = []string{v}; return nil },
	"lane":  func(f *admin.Filter, v string) error { f.Lanes = []string{v}; return nil },
	"group": func(f *admin.Filter, v string) error { f.Groups = []string{v}; return nil },
	"key":   func(f *admin.Filter, v string) error { f.Keys = []string{v}; return nil },
	"error": func(f *admin.Filter, v string) error { f.ErrorContains = v; return nil },
	"state": func(f *admin.Filter, v string) error {
		f.States = []pgwork.State{pgwork.State(strings.ToLower(v))}
		return nil
	},
	"id": func(f *admin.Filter, v string) (err error) {
		f.IDs, err = parseIDs(strings.FieldsFunc(v, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }))
		return err
	},
	"meta": func(f *admin.Filter, v string) error {
		key, value, found := strings.Cut(v, "=")
		if !found {
			return badInput("Write metadata as key=value, not %q.", v)
		}
		f.Meta = map[string]string{key: value}
		return nil
	},
	"since":  func(f *admin.Filter, v string) (err error) { f.CreatedSince, err = parseTime(v); return err },
	"before": func(f *admin.Filter, v string) (err error) { f.CreatedBefore, err = parseTime(v); return err },
}

// parseFilter takes a blank parameter, as an empty field sends it, for no condition.
func parseFilter(query url.Values) (filter, error) {
	f := filter{Terms: url.Values{}}
	for name, narrow := range filterTerms {
		if len(query[name]) > 1 {
			return f, badInput("The filter has %q more than once.", name)
		}
		if value := query.Get(name); value != "" {
			if err := narrow(&f.Filter, value); err != nil {
				return f, err
			}
			f.Terms.Set(name, value)
		}
	}
	return f, nil
}

func parseID(text string) (int64, error) {
	id, err := strconv.ParseInt(strings.TrimPrefix(text, "#"), 10, 64)
	if err != nil {
		return 0, badInput("%q is not a job's id.", text)
	}
	return id, nil
}

// parseIDs never returns nil, which in a filter would match every job.
func parseIDs(texts []string) (ids []int64, err error) {
	ids = make([]int64, len(texts))
	for i, text := range texts {
		if ids[i], err = parseID(text); err != nil {
			return nil, err
		}
	}
	return ids, nil
}

func parseTime(text string) (time.Time, error) {
	t, err := time.Parse("2006-01-02T15:04", text)
	if err != nil || t.IsZero() {
		return t, badInput("%q is not a time such as 2030-12-31T23:59.", text)
	}
	return t, nil
}
