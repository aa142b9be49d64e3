package admin_test

import (
	"encoding/base64"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/bigqueue"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestFilters(t *testing.T) {
	f := setup(t)
	succeeded, dead, retrying := f.add(mail.With("")), f.add(mail.With("die")), f.add(mail.With("fail"))
	f.drain()
	running, _ := f.hold(slow.With(""))
	withdrawn, _ := f.hold(slow.With(""))
	require.NoError(t, f.q.Cancel(f.ctx, f.q.Pool(), withdrawn))
	ready := f.add(resize.With("").Group("acme").Unique("k'1").Meta("a", "1").Meta("b", "2"))
	overdue := f.add(resize.With("").Delay(time.Microsecond).Meta("a", "1"))
	blocked := f.add(resize.With("").Lane("l").After(dead))
	split := must(f.q.Get(f.ctx, ready))(t).CreatedAt

	cases := map[string]struct {
		filter admin.Filter
		want   []int64
	}{
		"everything":     {admin.Filter{}, []int64{succeeded, dead, retrying, running, withdrawn, ready, overdue, blocked}},
		"ids":            {withIDs(ready, dead, dead, 999), []int64{dead, ready}},
		"ids and state":  {admin.Filter{IDs: []int64{ready, dead}, States: []pgwork.State{pgwork.StateDead}}, []int64{dead}},
		"tasks":          {admin.Filter{Tasks: []string{"slow", "resize", "slow"}}, []int64{running, withdrawn, ready, overdue, blocked}},
		"succeeded":      {inState(pgwork.StateSucceeded), []int64{succeeded}},
		"scheduled":      {inState(pgwork.StateScheduled), []int64{retrying}},
		"ready":          {inState(pgwork.StateReady), []int64{ready, overdue}},
		"running":        {inState(pgwork.StateRunning), []int64{running}},
		"canceled, held": {inState(pgwork.StateCanceled), []int64{withdrawn}},
		"two states":     {inState(pgwork.StateBlocked, pgwork.StateDead), []int64{dead, blocked}},
		"error":          {admin.Filter{ErrorContains: "mailBOX 100%"}, []int64{dead}},
		"no wildcards":   {admin.Filter{ErrorContains: "t_meout"}, nil},
		"lane":           {admin.Filter{Lanes: []string{"l"}}, []int64{blocked}},
		"group":          {admin.Filter{Groups: []string{"acme"}}, []int64{ready}},
		"key":            {admin.Filter{Keys: []string{"k'1"}}, []int64{ready}},
		"meta":           {admin.Filter{Meta: map[string]string{"a": "1", "b": "2"}}, []int64{ready}},
		"since":          {admin.Filter{CreatedSince: split}, []int64{ready, overdue, blocked}},
		"before":         {admin.Filter{CreatedBefore: split, Tasks: []string{"slow", "resize"}}, []int64{running, withdrawn}},
		"no ids":         {admin.Filter{IDs: []int64{}}, nil},
		"no tasks":       {admin.Filter{Tasks: []string{}}, nil},
		"no states":      {admin.Filter{States: []pgwork.State{}}, nil},
		"no lanes":       {admin.Filter{Lanes: []string{}}, nil},
	}
	for _, mode := range []string{"cache_statement", "exec", "simple_protocol"} {
		f := connect(t, withParam(t, f.url, "default_query_exec_mode", mode))
		for name, c := range cases {
			assert.Equal(t, c.want, f.ids(f.Jobs(f.ctx, c.filter)), "%s, %s", name, mode)
			assert.Equal(t, c.want, f.pagedIDs(c.filter, 2), "%s, %s", name, mode)
			assert.EqualValues(t, len(c.want), must(f.Count(f.ctx, c.filter))(t), "%s, %s", name, mode)
		}
	}
}

func TestOnlyJobsCarriesWhatMayBeLarge(t *testing.T) {
	f := setup(t)
	dead := f.add(mail.With("die"))
	f.drain()
	big := strings.Repeat("x", 5<<20)
	ids := f.addMany(3, resize.With(big))

	assert.Equal(t, append([]int64{dead}, ids...), f.ids(f.Jobs(f.ctx, admin.Filter{})))
	for job := range f.Jobs(f.ctx, withIDs(dead, ids[0])) {
		assert.True(t, assert.ObjectsAreEqual(must(f.q.Get(f.ctx, job.ID))(t), job), "job %d", job.ID)
	}
	summaries := must(f.JobPage(f.ctx, admin.Filter{}, admin.PageOptions{}))(t).Items
	for job := range f.Summaries(f.ctx, admin.Filter{}) {
		summaries = append(summaries, job)
	}
	require.Len(t, summaries, 8)
	assert.Equal(t, "Mailbox 100% full", summaries[0].LastError)
	for _, job := range summaries {
		assert.Zero(t, len(job.RawPayload)+len(job.Errors))
	}
}

func TestJobsHoldsNoConnectionAndEndsWhileJobsKeepComing(t *testing.T) {
	f := setup(t)
	want := f.addMany(3, mail.With(""))
	var got []int64
	for job, err := range f.Jobs(f.ctx, admin.Filter{}) {
		require.NoError(t, err)
		assert.Zero(t, f.q.Pool().Stat().AcquiredConns())
		got = append(got, job.ID)
		f.add(mail.With(""))
	}
	assert.Equal(t, want, got)
	for range f.Jobs(f.ctx, admin.Filter{}) {
		break // the runtime panics if the iterator goes on
	}
}

func TestListsOfABigQueueMissNothing(t *testing.T) {
	f := setup(t)
	require.NoError(t, bigqueue.Fill(f.ctx, f.q, 50_000))
	for condition, filter := range map[string]admin.Filter{
		"state = 'dead'":            inState(pgwork.StateDead),
		"group_name = 'tenant:999'": {Groups: []string{"tenant:999"}},
		// These states hold too many jobs for id order.
		"state <> 'blocked' and group_name = 'tenant:0'": {
			Groups: []string{"tenant:0"},
			States: slices.DeleteFunc(admin.States(), func(s pgwork.State) bool { return s == pgwork.StateBlocked }),
		},
	} {
		want := f.selectIDs(condition)
		assert.Equal(t, want, f.ids(f.Summaries(f.ctx, filter)), condition)
		assert.ElementsMatch(t, want, f.pagedIDs(filter, len(want)/4), condition)
	}
	unfinished := inState(pgwork.StateScheduled, pgwork.StateReady, pgwork.StateRunning)
	assert.Equal(t, f.selectIDs("state in ('scheduled', 'ready', 'running')"), slices.Sorted(slices.Values(f.pagedIDs(unfinished, 1000))))
	assert.EqualValues(t, 50_000, must(f.Count(f.ctx, admin.Filter{}))(t))
}

func (f fixture) selectIDs(condition string) []int64 {
	rows := must(f.q.Pool().Query(f.ctx, "select id from "+quotedSchema+".jobs where "+condition+" order by id"))(f.t)
	ids := must(pgx.CollectRows(rows, pgx.RowTo[int64]))(f.t)
	require.NotEmpty(f.t, ids, condition)
	return ids
}

func TestASlowSearchReturnsAPartialPage(t *testing.T) {
	f := setup(t)
	f.addMany(10_000, mail.With(""))
	last := f.add(mail.With("").Group("needle"))
	proxy := pgtest.NewProxy(t, f.url)
	far := connect(t, proxy.URL)
	require.NoError(t, far.q.Pool().Ping(f.ctx))
	proxy.Delay(50 * time.Millisecond)

	filter := admin.Filter{Groups: []string{"needle"}}
	page := must(far.JobPage(f.ctx, filter, admin.PageOptions{}))(t)
	assert.True(t, page.Partial)
	assert.Empty(t, page.Items)
	for page.Partial {
		page = must(f.JobPage(f.ctx, filter, admin.PageOptions{After: page.Next}))(t)
	}
	assert.Equal(t, []int64{last}, idsOf(page.Items))
	assert.Empty(t, page.Next)
}

func TestBadInputIsInvalid(t *testing.T) {
	f := setup(t)
	for _, filter := range []admin.Filter{
		inState("failed"), {Tasks: []string{"a\x00"}}, {ErrorContains: "\xff"}, {Meta: map[string]string{"a": "\x00"}},
	} {
		_, err := f.Count(f.ctx, filter)
		assert.ErrorIs(t, err, pgwork.ErrInvalid)
		_, err = f.Retry(f.ctx, filter)
		assert.ErrorIs(t, err, pgwork.ErrInvalid)
		_, err = f.JobPage(f.ctx, filter, admin.PageOptions{})
		assert.ErrorIs(t, err, pgwork.ErrInvalid)
	}
	assert.ErrorIs(t, f.Pause(f.ctx, ""), pgwork.ErrInvalid)
	_, err := f.JobPage(f.ctx, admin.Filter{}, admin.PageOptions{After: "?"})
	assert.ErrorIs(t, err, pgwork.ErrInvalid)
}

func FuzzCursor(f *testing.F) {
	q := must(pgwork.New(pgtest.Pool(f, pgtest.Database(f)), nil))(f)
	require.NoError(f, q.Migrate(f.Context()))
	for _, seed := range []string{
		`{"i":5}`, `{"i":-9223372036854775808}`, `{"s":"ready","t":"mail","p":9999999999,"g":"\u0000"}`,
		`{"s":"dead","t":"mail","d":"infinity","i":1}`, `{"s":"nonsense"}`, `[]`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		after := base64.RawURLEncoding.EncodeToString([]byte(text))
		if _, err := admin.New(q).JobPage(t.Context(), admin.Filter{Tasks: []string{"mail"}}, admin.PageOptions{After: after}); err != nil {
			require.ErrorIs(t, err, pgwork.ErrInvalid)
		}
	})
}
