// Package test holds the queue to its promises from outside, on real PostgreSQL, with a file for
// each area. Its tests run in the project's root, so that they can name the manual's pages.
package test
