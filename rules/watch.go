package rules

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/tokenbucket/tokenbucket/internal/tally"
)

const (
	// The file is read by its name at intervals, which follows an edit, a rename and a swapped symlink alike.
	pollInterval = 250 * time.Millisecond
	// settlePolls is how many readings in a row must agree, since a writer may be only part of the way through.
	settlePolls = 4
)

// Watch is [Load] for a Set that takes up each change of the file within two seconds, until it is closed.
// Buckets keep their use. A file that is bad, empty or missing leaves the last rules in force.
// Changes are logged to logger, or to [slog.Default] if that is nil.
func Watch(name string, logger *slog.Logger) (*Set, error) {
	data, err := readFile(name)
	if err != nil {
		return nil, err
	}
	s, err := parseNamed(name, data)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	s.reloads, s.stop = new(tally.Reloads), func() { cancel(); running.Wait() }
	w := &watcher{set: s, name: name, log: cmp.Or(logger, slog.Default()).With("file", name), inForce: data}
	running.Go(func() { w.run(ctx) })
	return s, nil
}

// Reloads returns how many changes of the file have been taken up, and how many refused.
func (s *Set) Reloads() (loaded, refused uint64) {
	if s.reloads == nil {
		return 0, 0
	}
	return s.reloads.Loaded.Load(), s.reloads.Refused.Load()
}

type watcher struct {
	set     *Set
	name    string
	log     *slog.Logger
	inForce []byte
}

func (w *watcher) run(ctx context.Context) {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	last, lastErr, polls := w.inForce, error(nil), settlePolls
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		data, err := readFile(w.name)
		if !bytes.Equal(data, last) || fmt.Sprint(err) != fmt.Sprint(lastErr) {
			last, lastErr, polls = data, err, 0
		}
		if polls++; polls == settlePolls {
			w.load(data, err)
		}
	}
}

func (w *watcher) load(data []byte, err error) {
	var loaded *Set
	if err == nil {
		loaded, err = Parse(data)
	}
	if err == nil && cutShort(data, w.inForce) {
		err = errors.New("the file seems to be cut short: if it is whole, end it with a newline")
	}
	if err != nil {
		w.set.reloads.Refused.Add(1)
		w.log.Error("rules: keeping the old rules", "error", err.Error())
		return
	}
	w.inForce = data
	w.set.table.Store(loaded.table.Load())
	w.set.reloads.Loaded.Add(1)
	w.log.Info("rules: reloaded", "rules", len(loaded.table.Load().rules))
}

// cutShort reports whether a file stops part of the way through a line or a file that it used to have, as 100/m does in 100/month.
func cutShort(data, old []byte) bool {
	last := data[bytes.LastIndexByte(data, '\n')+1:]
	if len(bytes.TrimSpace(last)) == 0 {
		return len(last) > 0 && bytes.HasPrefix(old, data) && len(bytes.TrimSpace(old[len(data):])) > 0
	}
	if rest, isPrefix := bytes.CutPrefix(old, data); isPrefix {
		return len(bytes.TrimSpace(rest)) > 0
	}
	partOfALine := false
	for line := range bytes.Lines(old) {
		rest, isPrefix := bytes.CutPrefix(line, last)
		if isPrefix && len(bytes.TrimSpace(rest)) == 0 {
			return false
		}
		partOfALine = partOfALine || isPrefix
	}
	return partOfALine
}
