package main

import (
	"log"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheDemo(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), log.New(&out, "", 0)))
	require.Equal(t, `Ada's sign-up commits: users 1, jobs 1
Bob's sign-up rolls back: users 1, jobs 1
Attempt 1 to mail ada@example.com fails
The worker is told to stop during attempt 2
Attempt 2 mails ada@example.com
The worker has stopped: users 1, jobs 0
`, out.String())
}
