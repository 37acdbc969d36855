package main

// Reading several logs as one, in order of time.

import (
	"bufio"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

const (
	longestLine = 1 << 20 // only the start of a longer one is read
	// disorder is how many lines out of place a request may be and still be decided in its turn.
	disorder = 1 << 16
)

// A logFile is one log, and its next request.
type logFile struct {
	name   string
	lines  *bufio.Reader
	parser logParser
	number int

	key []byte
	at  int64

	requests, skipped int
	firstSkipped      string
}

// openLog opens a file, or standard input for "-". Either may be gzipped.
func openLog(name string, stdin io.Reader, flags logFlags) (f *logFile, closeIt func(), err error) {
	in, closeIt := stdin, func() {}
	if name != "-" {
		file, err := os.Open(name) //nolint:gosec // the user's own choice
		if err != nil {
			return nil, nil, err
		}
		in, closeIt = file, func() { _ = file.Close() }
	}
	lines := bufio.NewReaderSize(in, 1<<16)
	if start, _ := lines.Peek(2); string(start) == "\x1f\x8b" {
		unpacked, err := gzip.NewReader(lines)
		if err != nil {
			closeIt()
			return nil, nil, fmt.Errorf("%s is damaged gzip: %w", name, err)
		}
		lines = bufio.NewReaderSize(unpacked, 1<<16)
	}
	return &logFile{name: name, lines: lines, parser: logParser{logFlags: flags}}, closeIt, nil
}

// advance moves to the next request. It returns io.EOF after the last.
func (f *logFile) advance(ctx context.Context) error {
	for {
		line, err := f.readLine(ctx)
		if errors.Is(err, io.EOF) {
			return err
		} else if err != nil {
			return fmt.Errorf("cannot read %s: %w", f.name, err)
		}
		f.number++
		if line = strings.TrimSpace(strings.TrimPrefix(line, "\uFEFF")); line == "" {
			continue
		}
		if f.key, f.at, err = f.parser.parse(line); err == nil {
			f.requests++
			return nil
		}
		if f.skipped++; f.skipped == 1 {
			f.firstSkipped = fmt.Sprintf("line %d: %v", f.number, err)
		}
	}
}

func (f *logFile) readLine(ctx context.Context) (string, error) {
	part, long, err := f.lines.ReadLine()
	line := string(part)
	for long && err == nil && ctx.Err() == nil {
		if part, long, err = f.lines.ReadLine(); len(line) < longestLine {
			line += string(part)
		}
	}
	if errors.Is(err, io.EOF) && line != "" {
		err = nil
	}
	return line, cmp.Or(err, ctx.Err())
}

// merge calls visit for every request of the files, always with the one whose next is earliest.
func merge(ctx context.Context, files []*logFile, visit func(*logFile)) error {
	var waiting []*logFile // earliest first
	advance := func(f *logFile) error {
		err := f.advance(ctx)
		if errors.Is(err, io.EOF) {
			return nil
		}
		i, _ := slices.BinarySearchFunc(waiting, f.at, func(other *logFile, at int64) int { return cmp.Compare(other.at, at) })
		waiting = slices.Insert(waiting, i, f)
		return err
	}
	for _, f := range files {
		if err := advance(f); err != nil {
			return err
		}
	}
	for len(waiting) > 0 {
		f := waiting[0]
		waiting = slices.Delete(waiting, 0, 1)
		visit(f)
		if err := advance(f); err != nil {
			return err
		}
	}
	return nil
}

// check returns why a file that has been read is of no use, if it is not.
func (f *logFile) check() error {
	switch p := &f.parser; {
	case f.requests == 0 && f.skipped > 0:
		return fmt.Errorf("no line of %s is in common or combined log format, or JSON that names a client; see %s", f.title(), f.firstSkipped)
	case f.requests > 0 && p.forwarded && !p.sawHeader:
		return fmt.Errorf("no line of %s has an X-Forwarded-For: name its field with --forwarded-field", f.title())
	}
	return nil
}

func (f *logFile) title() string {
	if f.name == "-" {
		return "the log"
	}
	return printable(f.name)
}

// A logSummary is what every report on a log says.
type logSummary struct {
	Requests     int     `json:"requests"`
	Clients      int     `json:"clients,omitempty"`
	Span         seconds `json:"span"`
	Skipped      int     `json:"skipped"`
	FirstSkipped string  `json:"first_skipped,omitempty"`
	Late         int     `json:"late"`
}

func (s *logSummary) printProblems(p *printer) {
	if s.Skipped > 0 {
		p.line("Lines skipped: %d. The first is %s.", s.Skipped, s.FirstSkipped)
	}
	if s.Late > 0 {
		p.line("Requests too far out of order to decide in their turn: %d. Pass each file by name, rather than joined.", s.Late)
	}
}

func isTerminal(stream any) bool {
	f, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

// replayLogs has read turn each request of the logs into an R, and then gives those to decide in
// order of time. decide reports whether one came after a later one.
func replayLogs[R any](cmd *cobra.Command, names []string, flags logFlags, read func(*logFile) R, decide func(R, int64) bool) (s logSummary, err error) {
	if len(names) == 0 {
		if names = []string{"-"}; isTerminal(cmd.InOrStdin()) {
			return s, errors.New("simulate needs --at, --traffic, --log, or a log on standard input")
		}
	}
	var files []*logFile
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		f, closeIt, err := openLog(name, cmd.InOrStdin(), flags)
		if err != nil {
			return s, err
		}
		defer closeIt()
		files = append(files, f)
	}
	progress := io.Discard
	if isTerminal(cmd.ErrOrStderr()) {
		progress = cmd.ErrOrStderr()
		defer func() { _, _ = fmt.Fprint(progress, "\r\x1b[K") }()
	}

	type timed struct {
		at      int64
		request R
	}
	var pending []timed
	decideEarliest := func(n int) {
		slices.SortFunc(pending, func(a, b timed) int { return cmp.Compare(a.at, b.at) })
		for _, t := range pending[:n] {
			if decide(t.request, t.at) {
				s.Late++
			}
		}
		s.Requests, pending = s.Requests+n, slices.Delete(pending, 0, n)
		_, _ = fmt.Fprintf(progress, "\r%d requests", s.Requests)
	}
	first, last := int64(math.MaxInt64), int64(0)
	err = merge(cmd.Context(), files, func(f *logFile) {
		first, last = min(first, f.at), max(last, f.at)
		if pending = append(pending, timed{f.at, read(f)}); len(pending) == 2*disorder {
			decideEarliest(disorder)
		}
	})
	if err != nil {
		return s, err
	}
	decideEarliest(len(pending))
	s.Span = seconds(time.UnixMicro(last).Sub(time.UnixMicro(first)))
	return s, s.addFiles(files)
}

// addFiles counts the lines that were skipped, and returns why the files are of no use, if they are not.
func (s *logSummary) addFiles(files []*logFile) error {
	for _, f := range files {
		if err := f.check(); err != nil {
			return err
		}
		if s.Skipped == 0 && f.skipped > 0 {
			if s.FirstSkipped = f.firstSkipped; len(files) > 1 {
				s.FirstSkipped = f.title() + ", " + f.firstSkipped
			}
		}
		s.Skipped += f.skipped
	}
	if s.Requests == 0 {
		return errors.New("the log is empty")
	}
	return nil
}
