package chat

// A stopMatcher is the Knuth-Morris-Pratt matcher of one stop string.
type stopMatcher struct {
	stopString    string
	matchedLength int // the length of the longest prefix of stopString that is a suffix of the stream
	// borderLengths[i] is the length of the longest proper prefix of stopString[:i+1] that is also its suffix. It
	// is computed lazily up to matchedLength, so an unmatched stop string needs no preprocessing.
	borderLengths []int32
}

// matchByte consumes the stream's next byte and returns the new matchedLength.
func (m *stopMatcher) matchByte(char byte) int {
	m.matchedLength = m.extendMatch(m.matchedLength, char)
	if i := len(m.borderLengths); i < m.matchedLength {
		borderLength := 0
		if i > 0 {
			borderLength = m.extendMatch(int(m.borderLengths[i-1]), m.stopString[i])
		}
		m.borderLengths = append(m.borderLengths, int32(borderLength))
	}
	return m.matchedLength
}

// extendMatch returns the length of the longest prefix of stopString that is a suffix of
// stopString[:prefixLength] followed by char.
func (m *stopMatcher) extendMatch(prefixLength int, char byte) int {
	for prefixLength > 0 && m.stopString[prefixLength] != char {
		prefixLength = int(m.borderLengths[prefixLength-1])
	}
	if m.stopString[prefixLength] == char {
		prefixLength++
	}
	return prefixLength
}
