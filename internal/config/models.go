package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"go.yaml.in/yaml/v4"
)

// A ModelItem is an item of the config file's "models".
type ModelItem[T any] struct {
	Flags T
	Scope
}

// DecodeModelList decodes the config file's "models". T is a kong flag struct with
// a "model" flag, and each item of the list has the flag names of T as its keys. If usedKeys is
// not nil, the other flags keep their defaults, so the variables in their values may be unset.
func DecodeModelList[T any](ctx *kong.DecodeContext, usedKeys []string, options ...kong.Option) ([]*ModelItem[T], error) {
	sequence, isFromFile := ctx.Scan.Pop().Value.(fileNode)
	if !isFromFile || sequence.Kind != yaml.SequenceNode && sequence.ShortTag() != "!!null" {
		return nil, errors.New(`write a list in the --config file, each item starting with "- model: "`)
	}
	var items []*ModelItem[T]
	for _, node := range sequence.Content {
		item := new(ModelItem[T])
		var err error
		if item.Scope, err = decodeModel(&item.Flags, fileNode{sequence.path, resolveAlias(node)}, usedKeys, options); err != nil {
			return nil, annotatedError{err} // It has the line of the key or the item.
		}
		items = append(items, item)
	}
	return items, nil
}

// decodeModel fills the kong flag struct target from item. The flags' environment variables do not apply.
func decodeModel(target any, item fileNode, usedKeys []string, options []kong.Option) (Scope, error) {
	settings := File{}
	resolver := kong.ResolverFunc(func(_ *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
		if usedKeys != nil && !slices.Contains(usedKeys, flag.Name) {
			return nil, nil
		}
		return settings[flag.Name].resolveValue(flag)
	})
	parser, err := kong.New(target, slices.Concat(options, []kong.Option{WithDecimalInts(), kong.Resolvers(resolver)})...)
	if err != nil {
		return Scope{}, err
	}
	keys := ListKeys(parser.Model.Node)
	if err := settings.addMapping(item.path, item.Node, keys, strings.Join(keys, ", ")+"; any other goes outside the list"); err != nil {
		return Scope{}, err
	}
	scope := Scope{origins: map[string]string{}, itemOrigin: fmt.Sprintf("%s line %d", item.path, item.Line)}
	for name, itemSetting := range settings {
		scope.origins[name] = itemSetting.origin
	}
	if scope.command, err = parser.Parse(nil); err != nil {
		return Scope{}, err
	}
	for _, flag := range scope.command.Flags() {
		if flag.Name == "model" && flag.Target.IsZero() {
			return Scope{}, fmt.Errorf("%s: the item names no model", scope.itemOrigin)
		}
	}
	return scope, nil
}
