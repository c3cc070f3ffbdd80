package redisclient

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/url"
	"strconv"
	"strings"

	"github.com/rs/zerolog"
)

// Options specify the address and the credentials of a store. Each new connection reads the files again.
type Options struct {
	// URL has one of these forms, with rediss instead of redis for TLS:
	//
	//	redis://[[user]:password@]host[:port][,host[:port]...][/db]
	//	redis+sentinel://[[user]:password@]host[:port][,host[:port]...]/master[/db]
	//
	// The second form accepts the query parameters sentinel_username and sentinel_password.
	URL string
	// CAFile is the path of PEM certificates that replace the system's root CAs.
	CAFile string
	// PasswordFile is the path of a file with the password, for a URL that has none.
	PasswordFile string
	// CertFile and KeyFile are the paths of a PEM client certificate and its key.
	CertFile, KeyFile string
	// FlagName is the flag that has URL, and the prefix of those of the files, for errors. The default is "--store".
	FlagName string
	// Log receives an event for each outage and recovery. The zero value disables logging.
	Log zerolog.Logger
	// DownMessage overrides the warning that is logged when an outage starts, to describe its
	// effect on the caller.
	DownMessage string
}

// Validate returns the errors of [Open] that need no connection.
func (o Options) Validate() error {
	_, err := newTarget(o)
	return err
}

// A target is a parsed [Options.URL], with the paths of the credential files.
type target struct {
	scheme              string
	addrs               []string
	masterName          string // empty without Sentinel
	db                  int
	credentials         credentials
	sentinelCredentials credentials
	tlsConfig           *tls.Config // nil without TLS; has no certificates

	passwordFile, caFile, certFile, keyFile string
	flagName                                flagName
}

type credentials struct{ username, password string }

// String returns the URL without credentials.
func (t *target) String() string {
	redactedURL := t.scheme + "://" + strings.Join(t.addrs, ",")
	if t.masterName != "" {
		redactedURL += "/" + url.PathEscape(t.masterName)
	}
	if t.db != 0 {
		redactedURL += "/" + strconv.Itoa(t.db)
	}
	return redactedURL
}

func newTarget(opts Options) (*target, error) {
	flag := flagName(cmp.Or(opts.FlagName, defaultFlagName))
	target, err := parseURL(strings.TrimSpace(opts.URL), flag)
	if err != nil {
		return nil, flag.newSetupError("the --store URL %v", err)
	}
	target.flagName = flag
	target.passwordFile, target.caFile, target.certFile, target.keyFile = opts.PasswordFile, opts.CAFile, opts.CertFile, opts.KeyFile
	switch {
	case opts.PasswordFile != "" && target.credentials.password != "":
		return nil, flag.newSetupError("both the --store URL and --store-password-file specify a password: remove one")
	case target.credentials.username != "" && !target.hasPassword():
		return nil, flag.newSetupError("the --store URL has a user and no password: write user:password@ or :password@, or add --store-password-file")
	case (opts.CertFile == "") != (opts.KeyFile == ""):
		return nil, flag.newSetupError("give both --store-cert and --store-key, or neither")
	case opts.CAFile != "" && target.tlsConfig == nil:
		return nil, flag.newSetupError("--store-ca requires TLS: start the --store URL with rediss")
	case opts.CertFile != "" && target.tlsConfig == nil:
		return nil, flag.newSetupError("--store-cert requires TLS: start the --store URL with rediss")
	}
	if _, _, err := target.readCredentials(context.Background()); err != nil {
		return nil, err
	}
	if _, err := target.readTLSConfig(); err != nil {
		return nil, err
	}
	return target, nil
}

func (t *target) hasPassword() bool { return t.credentials.password != "" || t.passwordFile != "" }

// parseURL never includes rawURL in an error, because any part of a malformed URL may
// contain the password.
func parseURL(rawURL string, flag flagName) (*target, error) {
	scheme, remainder, _ := strings.Cut(rawURL, "://")
	target := &target{scheme: strings.ToLower(scheme)}
	transport, usesSentinel := strings.CutSuffix(target.scheme, "+sentinel")
	if transport != "redis" && transport != "rediss" {
		return nil, errors.New("must start with redis://, rediss://, redis+sentinel:// or rediss+sentinel://, as in redis://localhost:6379")
	}

	// url.Parse does not accept a host list, so a placeholder replaces it.
	hostsEnd := strings.IndexAny(remainder+"/", "/?#")
	hostsStart := strings.LastIndex(remainder[:hostsEnd], "@") + 1
	parsedURL, err := url.Parse("redis://" + remainder[:hostsStart] + "hosts" + remainder[hostsEnd:])
	if err != nil || strings.ContainsAny(remainder[hostsEnd:], "@#") {
		return nil, flag.newSetupError("is malformed: percent-encode any / ? # @ %% or space in a password, or use --store-password-file")
	}
	target.credentials.username = parsedURL.User.Username()
	target.credentials.password, _ = parsedURL.User.Password()

	path, defaultPort := strings.Trim(parsedURL.Path, "/"), "6379"
	query, err := url.ParseQuery(parsedURL.RawQuery)
	if usesSentinel {
		defaultPort = "26379"
		if target.masterName, path, _ = strings.Cut(path, "/"); target.masterName == "" {
			return nil, errors.New("has no master name: write redis+sentinel://host:26379/name")
		}
		target.sentinelCredentials = credentials{query.Get("sentinel_username"), query.Get("sentinel_password")}
		query.Del("sentinel_username")
		query.Del("sentinel_password")
	}
	if err != nil || len(query) > 0 {
		return nil, errors.New("has an unknown or malformed parameter: the only ones are sentinel_username and sentinel_password, with redis+sentinel://")
	}
	if target.db, err = strconv.Atoi(cmp.Or(path, "0")); err != nil || target.db < 0 {
		return nil, errors.New("has a path that is not a database number: write redis://host:6379/0, or omit the path")
	}
	for host := range strings.SplitSeq(remainder[hostsStart:hostsEnd], ",") {
		hostURL, err := url.Parse("redis://" + strings.TrimSpace(host))
		if err != nil || hostURL.Hostname() == "" || !isValidPort(cmp.Or(hostURL.Port(), defaultPort)) {
			return nil, errors.New("has an invalid host or port: write redis://host:6379, or redis://:password@host:6379")
		}
		target.addrs = append(target.addrs, net.JoinHostPort(hostURL.Hostname(), cmp.Or(hostURL.Port(), defaultPort)))
	}

	if transport == "rediss" {
		target.tlsConfig = &tls.Config{}
		// Managed clusters announce IP addresses, but their certificate is for the hostname in
		// the URL.
		if len(target.addrs) == 1 {
			target.tlsConfig.ServerName, _, _ = net.SplitHostPort(target.addrs[0])
		}
	}
	return target, nil
}

func isValidPort(port string) bool {
	portNumber, err := strconv.ParseUint(port, 10, 16)
	return err == nil && portNumber > 0
}
