package clock

import (
	"testing"
	"time"
	"unsafe"
)

// A test cannot set the machine's clock. Moving the wall reading of the start, and not its
// monotonic reading, leaves exactly what doing so would.
func TestWallClockDoesNotMatter(t *testing.T) {
	for _, step := range []time.Duration{time.Hour, -time.Hour} {
		c := New()
		before := c.start.Round(0)
		*(*int64)(unsafe.Pointer(&c.start)) += int64(step/time.Second) << 30
		if moved := c.start.Round(0).Sub(before); moved != step {
			t.Fatalf("the wall reading moved by %v, want %v: time.Time has another layout", moved, step)
		}
		if now := time.Duration(c.Now()) * time.Microsecond; now < 0 || now > 30*time.Minute {
			t.Errorf("Now() = %v after the wall clock moved by %v", now, step)
		}
	}
}
