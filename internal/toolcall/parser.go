package toolcall

import (
	"iter"
	"strings"
)

// A Tool is a declared function.
type Tool struct {
	Name string
	// Parameters is the JSON Schema of the arguments, or empty.
	Parameters string
}

// Config specifies the reasoning and calls that an output may contain. The zero value parses all output as
// content.
type Config struct {
	// Format has no Calls if the output cannot contain any.
	Format        Format
	ReasoningMode ReasoningMode
	Tools         []Tool
	// MaxCalls is the number of calls after which the output ends.
	MaxCalls int
	// IsConstrained is true if the output is either calls or content that follows a grammar. Delimiters inside
	// that content are not parsed.
	IsConstrained bool
	// KeepsWhitespace is true if whitespace is significant in that content, as under a regular expression. The content
	// then starts directly after its delimiter.
	KeepsWhitespace bool
}

// IsVerbatim reports whether all output is content.
func (c *Config) IsVerbatim() bool {
	format := &c.Format
	return c.ReasoningMode == ReasoningDisabled && !format.HasCalls() && format.ContentOpen == "" && format.ContentClose == ""
}

// A Parser splits one sequence's output into reasoning, content and calls, and removes the delimiters. It
// never retracts a segment, so the concatenated segments are independent of chunk boundaries. It takes time
// linear in the output.
//
// It is a recursive-descent parser that runs as a coroutine, so it must end with Flush or Close.
type Parser struct {
	config      Config
	opener      string // Calls.Open without whitespace and the bracket of a list
	innerOpener string // see [Format.getInnerOpener]
	isAnchored  bool   // see [Format.isAnchored]

	input
	segmentBuffer
	received     strings.Builder // backs input.text
	resume, stop func()          // of the coroutine; nil until the first text arrives

	pendingSpace    string // discarded if it ends the reasoning or only calls follow it
	isAfterTag      bool   // only whitespace, which is discarded, has followed the last delimiter
	hasContent      bool
	inReasoning     bool
	isReadingSpace  bool // the text from input.offset is whitespace between words
	isReasoningHeld bool // the text from input.offset is either reasoning or calls
	inCall, isDone  bool
	// nextCallOffset is where the last failed attempt to read a call ended. No call starts before it, which
	// keeps the time linear.
	nextCallOffset int
	schemas        map[string]*toolSchema // by function name, parsed on first use
}

// NewParser returns a Parser in the initial state for config.
func NewParser(config Config) *Parser {
	opener := trimSpace(config.Format.Calls.Open)
	if config.Format.Calls.IsObject {
		opener = strings.TrimRight(opener, "["+whitespace)
	}
	return &Parser{
		config: config, opener: opener, innerOpener: config.Format.getInnerOpener(), isAnchored: config.Format.isAnchored(),
		inReasoning: config.ReasoningMode == ReasoningStarted,
	}
}

// MarkDelimiterToken returns the text to push for a special token: its marked form if it is part of a
// delimiter, otherwise "".
func (p *Parser) MarkDelimiterToken(tokenText []byte) string {
	if markedToken := MarkToken(string(tokenText)); !p.config.IsVerbatim() && p.config.Format.usesToken(markedToken) {
		return markedToken
	}
	return ""
}

// Push parses text and returns the segments that later input cannot change. text consists of whole characters
// and marked tokens.
func (p *Parser) Push(text string) []Segment {
	switch {
	case text == "", p.isDone:
		return nil
	case p.config.IsVerbatim():
		return []Segment{{Kind: Content, Text: text}}
	case p.resume == nil:
		p.startCoroutine()
	}
	p.received.WriteString(text)
	p.text = p.received.String()
	p.resume()
	return p.takeSegments()
}

func (p *Parser) startCoroutine() {
	next, stop := iter.Pull(func(yield func(struct{}) bool) {
		p.waitForText = func() bool { return yield(struct{}{}) } // false from the call of stop onwards
		p.readTurn()
	})
	p.resume, p.stop = func() { next() }, stop
}

// Flush ends the output and returns the buffered segments. If isTruncated, meaning that the model did not end
// the output itself, a buffered prefix of a delimiter or call is discarded and an open call stays incomplete.
func (p *Parser) Flush(isTruncated bool) []Segment {
	if !isTruncated {
		p.Close()
		return p.takeSegments()
	}
	switch {
	case p.isReasoningHeld:
		for held := (input{text: p.text, offset: p.offset}); held.peek() != endOfInput; {
			p.emitText(Reasoning, held.consumeText())
		}
	case p.isReadingSpace && !p.inReasoning && !p.isAfterTag:
		p.appendText(Content, p.pendingSpace+p.text[p.offset:])
	}
	segments, callCount, inCall := p.takeSegments(), p.callCount, p.inCall
	p.Close()
	p.segmentBuffer, p.inCall = segmentBuffer{callCount: callCount}, inCall
	return segments
}

// Close releases the parser's coroutine. It may be called repeatedly, and after Flush.
func (p *Parser) Close() {
	if p.stop != nil {
		p.stop()
	}
}

// IsDone reports whether MaxCalls or the end of the calls has ended the output. Further text is ignored.
func (p *Parser) IsDone() bool { return p.isDone }

// InReasoning reports whether the parsed text ends inside the reasoning section.
func (p *Parser) InReasoning() bool { return p.inReasoning }

// HasToolCalls reports whether at least one call has started and no call is incomplete.
func (p *Parser) HasToolCalls() bool { return p.callCount > 0 && !p.inCall }

// emitText emits pendingSpace followed by text, unless text is empty.
func (p *Parser) emitText(kind SegmentKind, text string) {
	if text != "" {
		p.appendText(kind, p.pendingSpace)
		p.appendText(kind, text)
		p.pendingSpace, p.isAfterTag, p.hasContent = "", false, p.hasContent || kind == Content
	}
}

// bufferSpace moves the next whitespace to pendingSpace, and returns the byte after it.
func (p *Parser) bufferSpace(kind SegmentKind) int {
	p.isReadingSpace = true
	space := p.consumeSpace()
	if p.isReadingSpace = false; space != "" && !p.isAfterTag {
		p.appendText(kind, p.pendingSpace) // not empty only if a special token separates two runs
		p.pendingSpace = space
	}
	return p.peek()
}
