package memory

import "github.com/tokenbucket/tokenbucket/internal/bucket"

// Take runs bucket.Take on buckets of the table.
func (t *Table[X]) Take(asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	entries := t.LockAll(asks, make([]*Entry[X], 0, 4))
	d, err := Take(entries, asks, into)
	t.UnlockAll(entries)
	return d, err
}

// Peek runs bucket.Peek on a bucket of the table.
func (t *Table[X]) Peek(a *bucket.Ask) (bucket.Outcome, error) {
	e := t.Lock(a.Key)
	defer t.Unlock(e)
	return bucket.Peek(e.Load(), a)
}

// Amend runs bucket.Amend on a bucket of the table.
func (t *Table[X]) Amend(target bucket.Target, change bucket.Change) (bucket.Outcome, error) {
	e := t.Lock(target.Key)
	defer t.Unlock(e)
	return e.Amend(target, change)
}

// Reset drops a bucket.
func (t *Table[X]) Reset(key string) {
	e := t.Lock(key)
	defer t.Unlock(e)
	e.rule = nil
}
