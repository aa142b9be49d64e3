package crontab_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/pgwork/pgwork/crontab"
)

func ExampleParse() {
	schedules, err := crontab.Parse(strings.NewReader(`
# Mondays at 04:30 UTC; after downtime, catch up on two days.
30 4 * * 1   send_digest ?id=weekly&fill=2d {onboarding: false}
0 */4 * * *  rollup
`))
	if err != nil {
		log.Fatal(err)
	}
	// Pass them to Work as WorkOptions.Schedules.
	for _, s := range schedules {
		fmt.Printf("%s runs %s at %q, backfill %v\n", s.Name, s.Spec.Task(), s.Cron, s.Backfill)
	}
	// Output:
	// weekly runs send_digest at "30 4 * * 1", backfill 48h0m0s
	// rollup runs rollup at "0 */4 * * *", backfill 0s
}
