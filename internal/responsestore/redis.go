package responsestore

import (
	"context"
	"crypto/sha256"
	_ "embed" // for the script
	"encoding/hex"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/rs/zerolog"

	"kvrelay/internal/redisclient"
)

const (
	// KeyPrefix starts every Redis key of stored responses.
	KeyPrefix = "kvrelay:response:"
	// tenantsKey is a set of the results of [GetTenantKeyPrefix], so that any gateway can sweep a tenant that is idle or was removed.
	tenantsKey = KeyPrefix + "tenants"

	// A call may take baseTimeout, plus its payload's time at minBytesPerSecond. That is the delay of the
	// responses that finish when Redis starts to hang. The client is then down, so later calls fail immediately.
	baseTimeout       = time.Second
	minBytesPerSecond = 8 << 20
)

//go:embed records.lua
var recordsScriptSource string

var recordsScript = redis.NewScript(recordsScriptSource)

// GetTenantKeyPrefix returns the start of tenant's Redis keys. Its hash tag maps them to one Cluster slot.
func GetTenantKeyPrefix(tenant string) string {
	digest := sha256.Sum256([]byte(tenant))
	return KeyPrefix + "{" + hex.EncodeToString(digest[:16]) + "}:"
}

// A redisBackend keeps the records in Redis; records.lua describes the keys.
type redisBackend struct {
	client *redisclient.Client
	ttl    time.Duration
	log    zerolog.Logger

	registeredPrefixes sync.Map // those that this process has added to tenantsKey
	unsafePolicy       string   // the last result of checkEvictionPolicy
}

func computeTimeout(byteCount int) time.Duration {
	return baseTimeout + time.Duration(byteCount)*time.Second/minBytesPerSecond
}

// runScript runs one operation of records.lua, and converts the status of a failure to an error.
func (b *redisBackend) runScript(ctx context.Context, timeout time.Duration, keyPrefix, operation string, args ...any) (reply []string, _ error) {
	args = append([]any{operation, b.ttl.Microseconds(), recordOverheadBytes}, args...)
	err := b.client.Attempt(ctx, timeout, func(ctx context.Context, session *redisclient.Session) (err error) {
		reply, err = recordsScript.Run(ctx, session.Commands(), []string{keyPrefix + "records", keyPrefix + "leaves"}, args...).StringSlice()
		return err
	})
	switch {
	case err != nil:
		return nil, err
	case reply[0] == "missing":
		return nil, &RecordError{reply[1], ErrNotFound}
	case reply[0] == "too_large":
		return nil, ErrTooLarge
	}
	return reply, nil
}

func (b *redisBackend) save(ctx context.Context, request *saveRequest) error {
	keyPrefix := GetTenantKeyPrefix(request.tenant)
	if _, isRegistered := b.registeredPrefixes.Load(keyPrefix); !isRegistered {
		if err := b.client.Attempt(ctx, baseTimeout, func(ctx context.Context, session *redisclient.Session) error {
			return session.Commands().SAdd(ctx, tenantsKey, keyPrefix).Err()
		}); err != nil {
			return err
		}
		b.registeredPrefixes.Store(keyPrefix, nil)
	}
	args := []any{request.record.ID, request.record.ParentID, request.mustExist, request.shareBytes, request.sizeBytes}
	for part, envelope := range request.record.Parts {
		args = append(args, string(part), envelope)
	}
	_, err := b.runScript(ctx, computeTimeout(request.sizeBytes), keyPrefix, "save", args...)
	return err
}

// load takes two round trips, so that memory is reserved for the envelopes and Lua does not copy them.
func (b *redisBackend) load(ctx context.Context, query *Query) (ids []string, envelopes [][]byte, _ error) {
	maxAncestorCount := 0
	if query.ShouldIncludeAncestors {
		maxAncestorCount = maxChainLength
	}
	var partNames []string
	for _, part := range query.Parts {
		partNames = append(partNames, string(part))
	}
	keyPrefix, args := GetTenantKeyPrefix(query.Tenant), []any{maxAncestorCount, query.ShouldRenew, strings.Join(partNames, " ")}
	for _, id := range query.IDs {
		args = append(args, id)
	}
	reply, err := b.runScript(ctx, baseTimeout, keyPrefix, "locate", args...)
	if err != nil {
		return nil, nil, err
	}
	byteCount, _ := strconv.Atoi(reply[1])
	if err := query.ReserveMemory(byteCount); err != nil {
		return nil, nil, err
	}
	if ids = reply[2:]; query.ShouldIncludeAncestors {
		slices.Reverse(ids)
	}
	var fields []string
	for _, id := range ids {
		for _, part := range partNames {
			fields = append(fields, id+":"+part)
		}
	}
	err = b.client.Attempt(ctx, computeTimeout(byteCount), func(ctx context.Context, session *redisclient.Session) error {
		values, err := session.Commands().HMGet(ctx, keyPrefix+"records", fields...).Result()
		envelopes = make([][]byte, len(values))
		for i, value := range values {
			if text, isPresent := value.(string); isPresent {
				envelopes[i] = []byte(text)
			}
		}
		return err
	})
	return ids, envelopes, err
}

func (b *redisBackend) delete(ctx context.Context, tenant, id string) error {
	_, err := b.runScript(ctx, baseTimeout, GetTenantKeyPrefix(tenant), "delete", id)
	return err
}

func (b *redisBackend) sweep(ctx context.Context) error {
	b.checkEvictionPolicy(ctx)
	var keyPrefixes []string
	if err := b.client.Attempt(ctx, redisclient.BaseTimeout, func(ctx context.Context, session *redisclient.Session) (err error) {
		if keyPrefixes, err = session.Commands().SMembers(ctx, tenantsKey).Result(); err == nil {
			keyPrefixes = append(keyPrefixes, b.restoreRegistrations(ctx, session, keyPrefixes)...)
		}
		return err
	}); err != nil {
		return err
	}
	for _, keyPrefix := range keyPrefixes {
		for hasMore := true; hasMore; {
			reply, err := b.runScript(ctx, redisclient.BaseTimeout, keyPrefix, "sweep")
			if err != nil {
				return err
			}
			hasMore = reply[0] == "more"
		}
	}
	return nil
}

// restoreRegistrations returns the prefixes that this process has added to tenantsKey but that are not among
// members, and adds them again. Redis loses them in a restart or an eviction, and saves do not notice that.
func (b *redisBackend) restoreRegistrations(ctx context.Context, session *redisclient.Session, members []string) (lostPrefixes []string) {
	slices.Sort(members)
	for keyPrefix := range b.registeredPrefixes.Range {
		if _, isMember := slices.BinarySearch(members, keyPrefix.(string)); !isMember {
			lostPrefixes = append(lostPrefixes, keyPrefix.(string))
		}
	}
	if len(lostPrefixes) > 0 {
		session.Commands().SAdd(ctx, tenantsKey, lostPrefixes) // It fails at maxmemory, and the next sweep repeats it.
	}
	return lostPrefixes
}

// checkEvictionPolicy logs a warning when a master starts to have a policy that evicts keys without a TTL. INFO may be denied.
func (b *redisBackend) checkEvictionPolicy(ctx context.Context) {
	session := b.client.GetSession()
	if session == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, redisclient.BaseTimeout)
	defer cancel()
	masters, _ := session.FindMasters(ctx)
	unsafePolicy := ""
	for _, master := range masters {
		if policy := master.InfoMap(ctx, "memory").Item("Memory", "maxmemory_policy"); redisclient.EvictsKeysWithoutTTL(policy) {
			unsafePolicy = policy
		}
	}
	if unsafePolicy != "" && b.unsafePolicy == "" {
		b.log.Warn().Str("policy", unsafePolicy).Msg("Redis can evict stored responses: set maxmemory-policy volatile-lru (docs/responses.md)")
	}
	b.unsafePolicy = unsafePolicy
}
