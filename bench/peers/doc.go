// Package peers holds tests against the real graphile-worker and River: importing what they wrote,
// and comparing add_job and remove_job with graphile-worker's.
package peers
