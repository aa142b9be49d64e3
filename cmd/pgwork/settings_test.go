package main

import (
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

func TestCommandsReadTimesUnderAnyDateStyle(t *testing.T) {
	s := newShell(t)
	due := time.Date(2100, 1, 2, 3, 4, 5, 0, time.UTC)
	job, err := s.q.Enqueue(t.Context(), s.q.Pool(), pgwork.Task[int]{Name: "t"}.With(0).At(due))
	require.NoError(t, err)
	database := s.q.Pool().Config().ConnConfig.Database
	_, err = s.q.Pool().Exec(t.Context(), `alter database `+database+` set datestyle = 'SQL, DMY';
		alter database `+database+` set intervalstyle = iso_8601`)
	require.NoError(t, err)

	assert.True(t, s.jobs()[0].RunAt.Equal(due))
	assert.Contains(t, s.ok("show", strconv.FormatInt(job.ID, 10)), "2100-01-0")
	s.ok("stats")
}
