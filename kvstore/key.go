package kvstore

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"strings"
)

// KeyPrefix is the prefix of all block key names. No other key uses it.
const KeyPrefix = "kvrelay:kv:"

// A BlockHash is a chained hash of a block's tokens, all preceding tokens, the tenant and
// the cache salt.
type BlockHash [sha256.Size]byte

// ComputeRootHash returns the parent hash of a sequence's first block. Sequences with
// different root hashes share no block.
func ComputeRootHash(tenant, salt string) BlockHash {
	return hashStrings(tenant, salt)
}

// ComputeNext returns the hash of the block that contains tokens and has the parent hash h.
// It does not allocate for up to 64 tokens.
func (h BlockHash) ComputeNext(tokens []int32) BlockHash {
	var buffer [len(h) + 64*4]byte
	input := append(buffer[:0], h[:]...)
	for _, token := range tokens {
		input = binary.LittleEndian.AppendUint32(input, uint32(token))
	}
	return sha256.Sum256(input)
}

// A Namespace is a hash of every input that determines a block's bytes, except those in its
// [BlockHash].
type Namespace [16]byte

// NewNamespace hashes parts into a namespace. The result depends on the order and the
// boundaries of parts.
func NewNamespace(parts ...string) Namespace {
	digest := hashStrings(parts...)
	return Namespace(digest[:])
}

// String returns n in hexadecimal.
func (n Namespace) String() string {
	return hex.EncodeToString(n[:])
}

func hashStrings(parts ...string) [sha256.Size]byte {
	var input []byte
	for _, part := range parts {
		input = binary.LittleEndian.AppendUint64(input, uint64(len(part)))
		input = append(input, part...)
	}
	return sha256.Sum256(input)
}

// A Key identifies one block.
type Key struct {
	Namespace Namespace
	Hash      BlockHash
}

// String returns the Redis key name: kvrelay:kv:<namespace>:<block hash>.
func (k Key) String() string {
	var buffer [len(KeyPrefix) + 2*len(k.Namespace) + 1 + 2*len(k.Hash)]byte
	name := append(buffer[:0], KeyPrefix...)
	name = hex.AppendEncode(name, k.Namespace[:])
	name = append(name, ':')
	return string(hex.AppendEncode(name, k.Hash[:]))
}

// ParseKey accepts exactly the names that [Key.String] returns.
func ParseKey(name string) (Key, error) {
	var key Key
	decoded, err := hex.DecodeString(strings.Replace(strings.TrimPrefix(name, KeyPrefix), ":", "", 1))
	if err == nil && len(decoded) == len(key.Namespace)+len(key.Hash) {
		key = Key{Namespace(decoded), BlockHash(decoded[len(key.Namespace):])}
		if key.String() == name {
			return key, nil
		}
	}
	return Key{}, fmt.Errorf("%.120q is not of the form %s<32 hex digits>:<64 hex digits>", name, KeyPrefix)
}
