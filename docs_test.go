package tokenbucket_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alicebob/miniredis/v2"
)

var goBlock = regexp.MustCompile("(?s)```go\n(.*?)```")

func goCommand(t *testing.T, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "go", args...).CombinedOutput()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", strings.Join(args, " "), err, out)
	}
	return string(out)
}

func TestReadmeProgramRuns(t *testing.T) {
	program := string(goBlock.FindSubmatch(must(os.ReadFile("README.md")))[1])
	file := filepath.Join(t.TempDir(), "main.go")
	noError(t, os.WriteFile(file, []byte(strings.Replace(program, "localhost:6379", miniredis.RunT(t).Addr(), 1)), 0o600))
	equal(t, "output", goCommand(t, "run", file), "true 99 redis\n")
}

func TestCodeInTheDocsIsCompiled(t *testing.T) {
	squeeze := func(b []byte) string { return strings.Join(strings.Fields(string(b)), " ") }
	var compiled string
	for _, file := range append(must(filepath.Glob("*/*_test.go")), "example_test.go") {
		compiled += squeeze(must(os.ReadFile(file)))
	}
	for _, page := range must(filepath.Glob("docs/*.md")) {
		if page == "docs/routers.md" { // which its own module checks
			continue
		}
		for _, block := range goBlock.FindAllSubmatch(must(os.ReadFile(page)), -1) {
			if !strings.Contains(compiled, squeeze(block[1])) {
				t.Errorf("%s has code that is in no example:\n%s", page, block[1])
			}
		}
	}
}

func TestRootPackageCompilesOnlyGoRedis(t *testing.T) {
	outside := func(pkg string) string {
		const format = `{{with .Module}}{{if not .Main}}{{$.ImportPath}}{{end}}{{end}}`
		return strings.Join(slices.Sorted(strings.FieldsSeq(goCommand(t, "list", "-deps", "-f", format, pkg))), " ")
	}
	equal(t, "dependencies", outside("."), outside("github.com/redis/go-redis/v9"))
	equal(t, "httplimit's heavy dependency", regexp.MustCompile(`grpc|protobuf|prometheus|opentelemetry|miniredis|cobra`).FindString(outside("./httplimit")), "")
}
