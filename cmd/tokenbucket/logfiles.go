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
	"os"
	"slices"
	"strings"
)

const longestLine = 1 << 20 // only the start of a longer one is read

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

// merge calls visit with every request of the files, always from the one whose next is earliest.
func merge(ctx context.Context, files []*logFile, visit func(key []byte, at int64)) error {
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
		visit(f.key, f.at)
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
