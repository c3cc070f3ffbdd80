package config

import (
	"encoding"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/dustin/go-humanize"
)

// A Keyword is a case-insensitive flag value, stored in lower case.
type Keyword string

var _ encoding.TextUnmarshaler = (*Keyword)(nil)

// UnmarshalText implements [encoding.TextUnmarshaler].
func (k *Keyword) UnmarshalText(text []byte) error {
	*k = Keyword(strings.ToLower(string(text)))
	return nil
}

// A StringList is a repeatable flag that also accepts comma-separated values.
type StringList []string

// Decode implements [kong.MapperValue]. The items of a YAML list are not split at commas.
func (l *StringList) Decode(ctx *kong.DecodeContext) error {
	token, err := ctx.Scan.PopValue("string")
	if err != nil {
		return err
	}
	var items []string
	switch value := token.Value.(type) {
	case string:
		if items = kong.SplitEscaped(value, ','); value == "" {
			items = []string{""} // An empty argument, such as an unset shell variable, is an error.
		}
	case []any:
		for _, item := range value {
			items = append(items, item.(string))
		}
	}
	for _, item := range items {
		if item = strings.TrimSpace(item); item == "" {
			return errors.New("a value is empty; remove it or fill it in")
		}
		*l = append(*l, item)
	}
	return nil
}

// A Count is a non-negative decimal integer flag.
type Count int

// UnmarshalText also accepts underscores, such as 1_000_000, as YAML does.
func (c *Count) UnmarshalText(text []byte) error {
	value, err := strconv.ParseUint(strings.ReplaceAll(string(text), "_", ""), 10, 40)
	if err != nil {
		return errors.New("expected a whole number of 0 or more, such as 1000")
	}
	*c = Count(value)
	return nil
}

// WithDecimalInts makes kong parse every int flag as a [Count]. By default it parses 0100 as octal.
func WithDecimalInts() kong.Option {
	return kong.TypeMapper(reflect.TypeFor[int](), kong.MapperFunc(func(ctx *kong.DecodeContext, target reflect.Value) error {
		var text string
		if err := ctx.Scan.PopValueInto("number", &text); err != nil {
			return err
		}
		var value Count
		if err := value.UnmarshalText([]byte(text)); err != nil {
			return fmt.Errorf("%w, but got %q", err, text)
		}
		target.SetInt(int64(value))
		return nil
	}))
}

// A ByteSize is a size flag such as 512MiB or 2GB.
type ByteSize int

// UnmarshalText rejects a size below 1 MiB, which most likely lacks its unit.
// It also rejects commas, because humanize ignores them and parses 1,5GB as 15 GB.
func (b *ByteSize) UnmarshalText(text []byte) error {
	sizeInBytes, err := humanize.ParseBytes(string(text))
	if err != nil || sizeInBytes < humanize.MiByte || sizeInBytes > math.MaxInt || strings.Contains(string(text), ",") {
		return fmt.Errorf("expected a size of 1MiB or more, such as 512MiB or 1.5GB, but got %q", text)
	}
	*b = ByteSize(sizeInBytes)
	return nil
}

func (b ByteSize) String() string { return humanize.IBytes(uint64(b)) }
