package main

import (
	"errors"
	"sync"

	"github.com/pgwork/pgwork"
)

// services stands in for a payment service, and for a mail server that fails its first call.
type services struct {
	mu                 sync.Mutex
	charges, mailCalls int
}

func (s *services) charge(idempotencyKey, card string) (id string, err error) {
	if card == "expired" {
		return "", pgwork.Permanent(errors.New("the card has expired"))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.charges++
	return "charge-for-" + idempotencyKey, nil
}

func (s *services) mailReceipt(charge string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.mailCalls++; s.mailCalls == 1 {
		return errors.New("the mail server is busy, so no receipt went out for " + charge)
	}
	return nil
}
