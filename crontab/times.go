package crontab

import (
	"math/bits"
	"strconv"
	"strings"

	gocron "github.com/netresearch/go-cron"

	"github.com/pgwork/pgwork/internal/cron"
)

const dayOfMonth, dayOfWeek = 2, 4

var fieldRanges = [5]struct{ first, size int }{{0, 60}, {0, 24}, {1, 31}, {1, 12}, {0, 7}}

// cronExpression returns an expression that fires when graphile-worker would fire these
// fields. The two read most fields alike, and those stay as they are written.
func cronExpression(fields [5]string) (string, error) {
	// A step too long for its field, such as */60, means the field's first value.
	for i, r := range fieldRanges {
		items := strings.Split(fields[i], ",")
		for j, item := range items {
			digits, isStep := strings.CutPrefix(item, "*/")
			if step, err := strconv.Atoi(digits); isStep && err == nil && step >= r.size {
				items[j] = strconv.Itoa(r.first)
			}
		}
		fields[i] = strings.Join(items, ",")
	}

	// A day field that lists every day, such as 0-6, is no restriction, so the other one
	// decides alone. Left as it is, it would make every day match.
	for _, i := range []int{dayOfMonth, dayOfWeek} {
		if countDays(i, fields[i]) == fieldRanges[i].size {
			fields[i] = "*"
		}
	}

	expr := strings.Join(fields[:], " ")
	_, err := cron.Parse(expr, "UTC")
	return expr, err
}

// countDays returns how many days a day field matches, or 0 if it is malformed.
func countDays(field int, text string) int {
	alone := []string{"*", "*", "*", "*", "*"}
	alone[field] = text
	parsed, _ := gocron.ParseStandard(strings.Join(alone, " "))
	spec, ok := parsed.(*gocron.SpecSchedule)
	if !ok {
		return 0
	}
	days := spec.Dom
	if field == dayOfWeek {
		days = spec.Dow
	}
	return bits.OnesCount32(uint32(days)) // the upper half holds the parser's flags
}
