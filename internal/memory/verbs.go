package memory

import "github.com/tokenbucket/tokenbucket/internal/bucket"

// Take runs bucket.Take on buckets of the table.
func (t *Table[X]) Take(asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	entries := t.LockAll(asks, make([]*Entry[X], 0, 4))
	d, err := Take(entries, asks, into)
	t.UnlockAll(entries)
	return d, err
}

// TakePlain runs Entry.TakePlain on a bucket of the table.
func (t *Table[X]) TakePlain(key string, r *bucket.Rule, now, least, most int64) (taken int64, left bucket.Amount, plain bool) {
	if e := t.tryLock(key); e != nil {
		taken, left, plain = e.TakePlain(r, now, least, most)
		e.Unlock()
	}
	return taken, left, plain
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
