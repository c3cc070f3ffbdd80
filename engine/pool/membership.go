package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"kvrelay/engine"
)

const (
	dnsInterval         = 2 * time.Second
	dnsTimeout          = 5 * time.Second
	maxAddressesPerName = 1024
	// gracePeriod is how long IsExpectingWorker reports true after a worker is added or lost.
	gracePeriod = 3 * time.Second
)

// A Target is one worker's URL or, if IsDNS, a host name that resolves to several workers.
type Target struct {
	Role  engine.Role
	URL   *url.URL // http or https, with a port and no path
	IsDNS bool
}

// ParseTarget accepts http://host:port and https://host:port, each with an optional
// "dns+" prefix; host:port; and a port on loopback, as a worker's --listen does. Its
// errors do not quote rawURL, which may contain a password.
func ParseTarget(role engine.Role, rawURL string) (Target, error) {
	rawURL, isDNS := strings.CutPrefix(strings.ToLower(strings.TrimSpace(rawURL)), "dns+")
	if _, err := strconv.Atoi(rawURL); err == nil {
		rawURL = "127.0.0.1:" + rawURL
	}
	if !strings.Contains(rawURL, "://") {
		rawURL = "http://" + rawURL
	}
	parsedURL, err := url.Parse(rawURL)
	switch {
	case err != nil, parsedURL.Hostname() == "", parsedURL.Scheme != "http" && parsedURL.Scheme != "https":
		return Target{}, errors.New("worker URL must be http[s]://HOST:PORT, or dns+http[s]://NAME:PORT for every address of a DNS name")
	case parsedURL.User != nil:
		return Target{}, errors.New("worker URL must not contain credentials; use --worker-secret")
	case strings.Trim(parsedURL.Path, "/") != "", parsedURL.RawQuery != "", parsedURL.Fragment != "":
		return Target{}, errors.New("worker URL must not have a path, query or fragment")
	}
	port := cmp.Or(parsedURL.Port(), map[string]string{"http": "80", "https": "443"}[parsedURL.Scheme])
	if portNumber, err := strconv.ParseUint(port, 10, 16); err != nil || portNumber == 0 {
		return Target{}, errors.New("worker URL port must be between 1 and 65535")
	}
	return Target{role, &url.URL{Scheme: parsedURL.Scheme, Host: net.JoinHostPort(parsedURL.Hostname(), port)}, isDNS}, nil
}

// An Endpoint is the network location of one worker.
type Endpoint struct {
	URL     *url.URL // the target's; its host is the TLS server name
	Address string   // the host:port to dial
}

func (e Endpoint) getID() string { return e.URL.Scheme + "://" + e.Address }

// AddWorker adds worker as a permanent member, which SetTargets does not remove.
func (p *Pool) AddWorker(role engine.Role, worker Worker) {
	p.mu.Lock()
	defer p.mu.Unlock()
	member := p.addMember(role, "", worker)
	member.id, member.hashSeed, member.health = member.name, hashWorkerID(member.name), Healthy
}

// SetTargets replaces the targets. A worker that is no longer a target receives
// no new sequence, and is closed when its last lease is released.
func (p *Pool) SetTargets(targets []Target) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.targets = slices.Clone(targets)
	maps.DeleteFunc(p.addressesByName, func(name string, _ []netip.Addr) bool { return !slices.Contains(p.listDNSNames(), name) })
	p.reconcileMembers()
	select {
	case p.targetsChanged <- struct{}{}:
	default:
	}
}

// IsExpectingWorker reports whether a worker may soon be available: one was added or lost within gracePeriod, or a first DNS lookup is pending.
func (p *Pool) IsExpectingWorker() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.remainingGracePeriod > 0 || slices.ContainsFunc(p.members, func(member *memberState) bool { return !member.isLeaving && member.age < gracePeriod }) ||
		slices.ContainsFunc(p.listDNSNames(), func(name string) bool { _, isResolved := p.addressesByName[name]; return !isResolved })
}

func (p *Pool) listDNSNames() (names []string) {
	for _, target := range p.targets {
		if target.IsDNS && !slices.Contains(names, target.URL.Hostname()) {
			names = append(names, target.URL.Hostname())
		}
	}
	return names
}

// resolveNames resolves every DNS target. A name whose lookup fails keeps its previous addresses, unless it does not exist.
func (p *Pool) resolveNames(ctx context.Context) {
	p.mu.Lock()
	names := p.listDNSNames()
	p.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, dnsTimeout)
	defer cancel()
	var lookups sync.WaitGroup
	for _, name := range names {
		lookups.Go(func() {
			addresses, err := p.cfg.Lookup(ctx, "ip", name)
			dnsErr, _ := errors.AsType[*net.DNSError](err)
			p.mu.Lock()
			defer p.mu.Unlock()
			previousAddresses, isResolved := p.addressesByName[name]
			if err != nil && (dnsErr == nil || !dnsErr.IsNotFound) {
				addresses = previousAddresses
			}
			if len(addresses) == 0 && (!isResolved || len(previousAddresses) > 0) {
				p.cfg.Log.Warn().Str("name", name).Err(err).Msg("a DNS worker target resolves to no address")
			}
			p.addressesByName[name] = selectAddressFamily(addresses)
			p.reconcileMembers()
		})
	}
	lookups.Wait()
}

// selectAddressFamily prefers IPv4, because a dual-stack worker would otherwise be added twice.
func selectAddressFamily(addresses []netip.Addr) []netip.Addr {
	var selected []netip.Addr
	for _, addr := range addresses {
		selected = append(selected, addr.Unmap())
	}
	if slices.ContainsFunc(selected, netip.Addr.Is4) {
		selected = slices.DeleteFunc(selected, netip.Addr.Is6)
	}
	slices.SortFunc(selected, netip.Addr.Compare)
	return selected[:min(len(selected), maxAddressesPerName)]
}

// reconcileMembers adds a member for each new endpoint, and marks members that match no target as leaving.
func (p *Pool) reconcileMembers() {
	var endpoints []Endpoint
	roles := map[string]engine.Role{}
	for _, target := range p.targets {
		for _, endpoint := range p.listEndpoints(target) {
			if role, isListed := roles[endpoint.getID()]; !isListed {
				endpoints, roles[endpoint.getID()] = append(endpoints, endpoint), target.Role
			} else if role != target.Role {
				roles[endpoint.getID()] = Both
			}
		}
	}
	for _, member := range p.members {
		role, isListed := roles[member.id]
		if member.isLeaving = member.endpoint.URL != nil && (!isListed || role != member.role); !member.isLeaving {
			delete(roles, member.id)
		}
	}
	for _, endpoint := range endpoints {
		if role, isNew := roles[endpoint.getID()]; isNew {
			p.cfg.DrainSet.removeExpiredKeys()
			p.addMember(role, endpoint.getID(), p.cfg.Connect(endpoint)).endpoint = endpoint
		}
	}
}

func (p *Pool) listEndpoints(target Target) (endpoints []Endpoint) {
	if !target.IsDNS {
		return []Endpoint{{target.URL, target.URL.Host}}
	}
	for _, addr := range p.addressesByName[target.URL.Hostname()] {
		endpoints = append(endpoints, Endpoint{target.URL, net.JoinHostPort(addr.String(), target.URL.Port())})
	}
	return endpoints
}

// addMember names the new member after its role and the lowest unused index.
func (p *Pool) addMember(role engine.Role, id string, worker Worker) *memberState {
	prefix, usedNames := string(role), map[string]bool{}
	if role == Both {
		prefix = "worker"
	}
	for _, existing := range p.members {
		usedNames[existing.name] = true
	}
	member := &memberState{
		id: id, hashSeed: hashWorkerID(id), role: role, worker: worker, health: Down,
		leases: map[*Lease]struct{}{},
	}
	for index := 0; member.name == "" || usedNames[member.name]; index++ {
		member.name = fmt.Sprintf("%s-%d", prefix, index)
	}
	p.members = append(p.members, member)
	return member
}
