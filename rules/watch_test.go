package rules_test

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/rules"
)

func fileWith(limit string) string { return "rules:\n  - name: all\n    limit: " + limit + "\n" }

func write(name, text string) error { return os.WriteFile(name, []byte(text), 0o600) }

func TestReload(t *testing.T) {
	for name, change := range map[string]func(dir, text string) error{
		"an edit": func(dir, text string) error { return write(filepath.Join(dir, "limits.yaml"), text) },
		"a rename": func(dir, text string) error {
			return errors.Join(write(filepath.Join(dir, "new"), text), os.Rename(filepath.Join(dir, "new"), filepath.Join(dir, "limits.yaml")))
		},
		"a ConfigMap's swap": func(dir, text string) error {
			version := must(os.MkdirTemp(dir, "..version"))
			_ = os.Symlink("..data/limits.yaml", filepath.Join(dir, "limits.yaml")) // it is made only once
			return errors.Join(write(filepath.Join(version, "limits.yaml"), text),
				os.Symlink(version, filepath.Join(dir, "..tmp")), os.Rename(filepath.Join(dir, "..tmp"), filepath.Join(dir, "..data")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log strings.Builder
				dir, l := t.TempDir(), must(tokenbucket.NewLocal())
				defer l.Close()
				expect(t, "error", change(dir, fileWith("100/month")), nil)
				set := must(rules.Watch(filepath.Join(dir, "limits.yaml"), slog.New(slog.NewTextHandler(&log, nil))))
				for i, step := range []struct {
					file  string
					limit int64
				}{
					{fileWith("100/month"), 100}, {fileWith("200/month"), 200}, {"", 200}, {"rules:\n  - nam", 200}, {fileWith("0/month"), 200},
					{strings.TrimSuffix(fileWith("200/m"), "\n"), 200}, {strings.TrimSuffix(fileWith("300/month"), "\n"), 300},
				} {
					expect(t, "error", change(dir, step.file), nil)
					time.Sleep(2 * time.Second)
					expect(t, "left after "+step.file, must(set.Decide(t.Context(), l, rules.Request{})).Tightest().Result.Remaining, step.limit-int64(i)-1)
				}
				expect(t, "error", os.Remove(filepath.Join(dir, "limits.yaml")), nil)
				time.Sleep(time.Minute)
				set.Close()
				loaded, refused := set.Reloads()
				expect(t, "reloads", [2]uint64{loaded, refused}, [2]uint64{2, 5})
				expect(t, "errors logged", strings.Count(log.String(), "keeping the old rules"), 5)
				expect(t, "the line is logged", strings.Contains(log.String(), "line 3"), true)
			})
		})
	}
}

func TestFileThatIsStillGrowingIsNotLoaded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		name, text := filepath.Join(t.TempDir(), "limits.yaml"), fileWith("1/s")
		expect(t, "error", write(name, text), nil)
		set := must(rules.Watch(name, slog.New(slog.DiscardHandler)))
		defer set.Close()
		for _, rule := range []string{"a", "b", "c", "d"} {
			text += "  - {name: " + rule + ", limit: 1/s}\n"
			expect(t, "error", write(name, text), nil)
			time.Sleep(600 * time.Millisecond)
			expect(t, "rules meanwhile", len(set.Names()), 1)
		}
		time.Sleep(time.Second)
		expect(t, "rules", len(set.Names()), 5)
	})
}
