package httpworker

import (
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"kvrelay/internal/rawjson"
)

// A MediaPolicy lists the hosts, in lower case, from which clients may make a server
// fetch media. "*" allows every URL. Inline data: URLs are always allowed.
type MediaPolicy []string

// ParseMediaPolicy validates and normalizes host names and IP addresses.
func ParseMediaPolicy(hosts []string) (policy MediaPolicy, _ error) {
	hostName := regexp.MustCompile(`^[a-z0-9_-]+(\.[a-z0-9_-]+)*$`)
	for _, host := range hosts {
		host = strings.ToLower(host)
		if _, err := netip.ParseAddr(host); err != nil && host != "*" && !hostName.MatchString(host) {
			return nil, fmt.Errorf("%q is not a host name: write one such as images.example.com, with no scheme, port, path or wildcard, or * alone", host)
		}
		policy = append(policy, host)
	}
	return policy, nil
}

// isURLAllowed accepts only URLs whose host Go and the servers parse identically:
// those with no userinfo, backslash or escape before the path.
func (p MediaPolicy) isURLAllowed(rawURL string) bool {
	const inlineScheme = "data:"
	if rawURL == "" || strings.EqualFold(rawURL[:min(len(rawURL), len(inlineScheme))], inlineScheme) || slices.Contains(p, "*") {
		return true
	}
	parsed, err := url.Parse(rawURL)
	if err != nil || parsed.User != nil || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return false
	}
	isASCII := !strings.ContainsFunc(parsed.Host, func(r rune) bool { return r > '~' }) // ToLower maps some other characters to ASCII.
	return isASCII && slices.Contains(p, strings.ToLower(parsed.Hostname()))
}

// ValidateMessages rejects a disallowed media URL at any depth of messages, the value of the
// field param. It ignores each part's type, because vLLM also infers that from these names.
func (p MediaPolicy) ValidateMessages(param, messages string) error {
	mediaFields := []string{"image_url", "audio_url", "video_url", "file_url"}
	for path, token := range rawjson.ScanMembers(messages) {
		depth := len(path)
		if token[0] != '"' || depth > 4 && path[1] == "content" && path[3] == "input" {
			continue // The arguments of a tool_use block are only rendered.
		}
		field := path[depth-1]
		isImageSource := field == "url" && depth > 1 && path[depth-2] == "source" // of an image block in Anthropic's format
		if (field == "url" || field == "data") && depth > 1 {
			field = path[depth-2]
		}
		// These hold base64 data, which has no colon, or for llama-server a URL.
		isInlineFieldURL := (field == "input_audio" || field == "input_video") && strings.Contains(rawjson.Unquote(token), ":")
		if (isInlineFieldURL || isImageSource || slices.Contains(mediaFields, field)) && !p.isURLAllowed(rawjson.Unquote(token)) {
			return NewParamError(param, "has a URL in '%s' that this server does not fetch. Send the media inline as a data: URL, or ask the operator to add its host to --allowed-media-domain", field)
		}
	}
	return nil
}
