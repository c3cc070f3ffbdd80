// Package optional converts values that a JSON document may omit or set to null.
package optional

import "encoding/json/jsontext"

// GetOrDefault returns *value, or defaultValue if value is nil.
func GetOrDefault[T any](value *T, defaultValue T) T {
	if value == nil {
		return defaultValue
	}
	return *value
}

// FromString returns a pointer to value, or nil (JSON null) if value is empty.
func FromString[S ~string](value S) *S {
	if value == "" {
		return nil
	}
	return new(value)
}

// IsAbsent reports whether a raw JSON field was omitted or is null.
func IsAbsent(value jsontext.Value) bool { return len(value) == 0 || value.Kind() == 'n' }
