package kvstore_test

import (
	"bytes"
	"flag"
	"runtime"
	"slices"
	"testing"

	"kvrelay/kvstore"

	"pgregory.net/rapid"
)

// The Store contract tests in kvstore/redis also run against Memory.

func TestMemoryEvictsLeastRecentlyUsed(t *testing.T) {
	const maxBytes = 1000
	if err := flag.Set("rapid.seed", "1"); err != nil {
		t.Fatal(err)
	}
	rapid.Check(t, func(t *rapid.T) {
		ctx, memory := t.Context(), kvstore.NewMemory(maxBytes)
		var referenceEntries []kvstore.Entry // the least recently used first
		removeEntry := func(key kvstore.Key) (entry kvstore.Entry, ok bool) {
			index := slices.IndexFunc(referenceEntries, func(e kvstore.Entry) bool { return e.Key == key })
			if index < 0 {
				return entry, false
			}
			entry = referenceEntries[index]
			referenceEntries = slices.Delete(referenceEntries, index, index+1)
			return entry, true
		}
		touchEntry := func(key kvstore.Key) (value []byte, ok bool) {
			entry, ok := removeEntry(key)
			if ok {
				referenceEntries = append(referenceEntries, entry)
			}
			return entry.Value, ok
		}
		countUsedBytes := func() (totalBytes int) {
			for _, entry := range referenceEntries {
				totalBytes += max(len(entry.Value), 64)
			}
			return totalBytes
		}
		keyGenerator := rapid.Map(rapid.ByteMax(7), func(b byte) kvstore.Key { return kvstore.Key{Hash: kvstore.BlockHash{b}} })

		t.Repeat(map[string]func(*rapid.T){
			"put": func(t *rapid.T) {
				size := rapid.SampledFrom([]int{250, 0, 100, 600, maxBytes, maxBytes + 1}).Draw(t, "size")
				entry := kvstore.Entry{Key: keyGenerator.Draw(t, "key"), Value: bytes.Repeat([]byte{rapid.Byte().Draw(t, "fill")}, size)}
				if err := memory.Put(ctx, []kvstore.Entry{entry}); (err != nil) != (size > maxBytes) {
					t.Fatalf("Put of %d bytes returned %v", size, err)
				}
				if size <= maxBytes {
					removeEntry(entry.Key)
					for referenceEntries = append(referenceEntries, entry); countUsedBytes() > maxBytes; {
						referenceEntries = referenceEntries[1:]
					}
				}
			},
			"lookup": func(t *rapid.T) {
				key, expected := keyGenerator.Draw(t, "key"), kvstore.Absent
				if value, ok := touchEntry(key); ok {
					expected = len(value)
				}
				if sizes, err := memory.Lookup(ctx, []kvstore.Key{key}); err != nil || sizes[0] != expected {
					t.Fatalf("Lookup returned %v, %v, expected %d", sizes, err, expected)
				}
			},
			"get": func(t *rapid.T) {
				key := keyGenerator.Draw(t, "key")
				expected, ok := touchEntry(key)
				actual := make([]byte, len(expected), len(expected)+kvstore.ReadPadding)
				if err := memory.Get(ctx, []kvstore.Entry{{Key: key, Value: actual}})[0]; (err == nil) != ok || !bytes.Equal(actual, expected) {
					t.Fatalf("Get returned %x, %v, expected %x", actual, err, expected)
				}
			},
			"delete": func(t *rapid.T) {
				key := keyGenerator.Draw(t, "key")
				removeEntry(key)
				if err := memory.Delete(ctx, []kvstore.Key{key}); err != nil {
					t.Fatal(err)
				}
			},
		})
	})
}

func TestMemoryReusesEvictedBuffers(t *testing.T) {
	memory := kvstore.NewMemory(4 * largeShape.Size())
	entries := []kvstore.Entry{{Value: newEncodedBlock(largeShape)}}
	var statsBefore, statsAfter runtime.MemStats
	runtime.ReadMemStats(&statsBefore)
	for range 100 {
		entries[0].Key.Hash[0]++
		if err := memory.Put(t.Context(), entries); err != nil {
			t.Fatal(err)
		}
	}
	runtime.ReadMemStats(&statsAfter)
	if blockCount := int(statsAfter.TotalAlloc-statsBefore.TotalAlloc) / largeShape.Size(); blockCount > 4 {
		t.Errorf("actual %d blocks allocated, expected at most 4", blockCount)
	}
}
