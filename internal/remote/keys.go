package remote

// What keys are called in Redis.

import (
	"hash/crc32"
	"strconv"
	"strings"
)

const (
	clusterSlots = 16384
	// MaxHashTags is the most that keys can be spread over.
	MaxHashTags = 1024
	// ownTag goes before a key that has a hash tag while others are given one, so that the two never collide.
	ownTag = "="
)

// before returns the text that goes before a key in Redis.
func (s *Store) before(key string) string {
	switch {
	case s.tagged == nil || key == "": // the second is the fleet's
		return s.Prefix
	case hashTag(key) != "":
		return s.Prefix + ownTag
	}
	return s.tagged[crc32.ChecksumIEEE([]byte(key))%uint32(len(s.tagged))]
}

// KeyOf returns the key that has a name in Redis, for a limiter with this prefix and perhaps hash tags.
func KeyOf(name, prefix string, hashTags int) string {
	key := strings.TrimPrefix(name, prefix)
	if hashTags == 0 {
		return key
	}
	if _, rest, given := strings.Cut(key, "}"); given && key[0] == '{' {
		return rest
	}
	return strings.TrimPrefix(key, ownTag)
}

func hashTag(name string) string {
	_, rest, _ := strings.Cut(name, "{")
	tag, _, closed := strings.Cut(rest, "}")
	if !closed {
		return ""
	}
	return tag
}

// taggedPrefixes returns the prefix followed by each of n hash tags. The i'th is the least number
// that falls in the middle half of the i'th n'th of the slots, so masters that split those evenly get as many each.
func taggedPrefixes(prefix string, n int) []string {
	if n == 0 {
		return nil
	}
	prefixes := make([]string, n)
	for number, left := 0, n; left > 0; number++ {
		tag := strconv.Itoa(number)
		quarter := slot(tag) * 4 * n / clusterSlots
		if i := quarter / 4; prefixes[i] == "" && (quarter%4 == 1 || quarter%4 == 2) {
			prefixes[i], left = prefix+"{"+tag+"}", left-1
		}
	}
	return prefixes
}

// slot is Cluster's hash of a tag, a CRC-16, which go-redis does not export.
func slot(tag string) int {
	var crc uint16
	for _, b := range []byte(tag) {
		crc ^= uint16(b) << 8
		for range 8 {
			crc = crc<<1 ^ crc>>15*0x1021
		}
	}
	return int(crc % clusterSlots)
}
