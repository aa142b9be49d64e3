package planner

import "time"

// lockedRetry is when to come back to a group whose jobs may have been locked.
const lockedRetry = 100 * time.Millisecond

// Pick asks for up to Quota jobs of a stream, from a position on.
type Pick struct {
	Stream
	From  Position
	Quota int
	// TurnAt is when its group's turn fell due.
	TurnAt time.Time
}

// Claim is a request for jobs. Room bounds those of them that a limit governs. The job that
// reaches MaxBytes is the last.
type Claim struct {
	Picks                 []Pick
	Total, Room, MaxBytes int
	// Order numbers the picks from 1, job by job, in the order in which limits are to be shared.
	// It is nil if the first pick has all the quota.
	Order []int32
	// Rivals are the tasks that may have more urgent jobs than a picked group's. If the group's limit has
	// let those go since the survey, the pick yields to them.
	Rivals []string
}

// Result is what one pick of a claim came to.
type Result struct {
	Jobs, Bytes int
	Last        Position
	// Limit is nil unless a limit, a pause or a snooze governs the stream.
	Limit *Limit
}

// Limit is what limits and holds did to a pick.
type Limit struct {
	// ByTask says that its task has one, and not only its group.
	ByTask bool `json:"by_task"`
	// TaskHeld and GroupHeld say that no more of their jobs may start now.
	TaskHeld  bool `json:"task_held"`
	GroupHeld bool `json:"group_held"`
	// Busy says that this is only because another worker had the limits locked.
	Busy bool `json:"busy"`
	// TaskWait is the seconds until the task's may, or nil if that takes the end of a job.
	TaskWait *float64 `json:"task_wait"`
}

// picked returns the candidates that the claim names: all of a turn's if any has a quota, since they
// go to the back of the line together, and then those that it only checks.
func (p *Plan) picked() (picked []*candidate) {
	served := map[*turn]bool{}
	for _, c := range p.candidates {
		served[c.turn] = served[c.turn] || c.quota > 0
	}
	for i := range p.candidates {
		if c := &p.candidates[i]; c.quota > 0 || c.Group != "" && served[c.turn] {
			picked = append(picked, c)
		}
	}
	for i := range p.checked {
		picked = append(picked, &p.checked[i])
	}
	return picked
}

// Claim asks for the quotas. It has no picks if the peek saw nothing.
func (p *Plan) Claim() Claim {
	claim := Claim{MaxBytes: MaxBytes, Rivals: p.rivals}
	batchSize, numbers := p.planner.maxJobs, map[*stream]int32{}
	for _, c := range p.picked() {
		claim.Picks, claim.Total = append(claim.Picks, c.pick(c.quota)), claim.Total+c.quota
		numbers[c.stream] = int32(len(claim.Picks))
		batchSize = min(batchSize, c.task.batchSize)
	}
	for _, i := range p.order {
		claim.Order = append(claim.Order, numbers[p.candidates[i].stream])
	}
	claim.Room = p.Room * batchSize
	return claim
}

// Record takes in the result of each pick of the claim.
func (p *Plan) Record(results []Result, now, dbNow time.Time) {
	planner := p.planner
	var bytes, jobs, unlimited, served, held int
	for _, r := range results {
		bytes, jobs = bytes+r.Bytes, jobs+r.Jobs
	}
	if jobs > 0 {
		planner.maxJobs = min(MaxBytes*jobs/max(bytes, 1)+1, MaxJobs)
	}
	for i, c := range p.picked() {
		r, limit := results[i], results[i].Limit
		if limit == nil {
			limit = &Limit{}
			unlimited++
		}
		if c.task.limited = limit.ByTask; limit.TaskHeld {
			planner.holdTask(c.task, limit, now)
		}
		if r.Jobs > 0 {
			served++
		} else if limit.GroupHeld {
			held++
		}
		// A limit may have cut the quota, so only a pick that yielded nothing is known to be over.
		short := r.Jobs < c.quota && bytes < MaxBytes && (r.Limit == nil || r.Jobs == 0 && p.Room > jobs)
		c.done = limit.GroupHeld || short || c.quota > 0 && !c.more && r.Jobs == len(c.seen)
		if l := c.level; l != nil && r.Jobs > 0 {
			l.job, l.servedAt, l.taken = lagging(r.Last, dbNow), dbNow, r.Jobs
		} else if l != nil && c.done && r.Limit == nil {
			l.job = Position{DueAt: dbNow} // its jobs are locked, and must not fill every survey
		} else if limit.GroupHeld {
			planner.incomplete = true // a survey says when its turn comes
		} else if l == nil && c.done && r.Jobs == 0 {
			c.task.turnDue = Earliest(c.task.turnDue, dbNow.Add(lockedRetry))
		}
	}
	for i := range p.candidates {
		if c := &p.candidates[i]; !c.more && len(c.seen) == 0 {
			c.done = true
		}
	}
	if planner.lastSole = nil; len(p.candidates) == 1 && len(results) == 1 && unlimited == 1 && p.candidates[0].Group == "" {
		planner.lastSole = p.candidates[0].stream
	}
	planner.onlyLimited = unlimited == 0 && len(results) > 0
	if planner.onlyLimited && served > 0 {
		if planner.share = jobs / served; jobs == p.Room { // no limit cut the claim short
			planner.share = min(planner.share+planner.share/4+1, limitedShare)
		}
	}
	planner.passingOver = held >= min(len(results), 4) && held > served
}

// InOrder lines up what each pick of a claim yielded, in the order in which the jobs are to start.
func InOrder[Job any](claim Claim, yielded [][]Job) []Job {
	if claim.Order == nil && len(yielded) > 0 {
		return yielded[0]
	}
	jobs, next := make([]Job, 0, len(claim.Order)), make([]int, len(yielded))
	for _, number := range claim.Order {
		if i := number - 1; next[i] < len(yielded[i]) {
			jobs = append(jobs, yielded[i][next[i]])
			next[i]++
		}
	}
	return jobs
}
