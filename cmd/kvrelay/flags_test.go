package main

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/google/go-cmp/cmp"
)

var shouldUpdate = flag.Bool("update", false, "rewrite the tables of docs/flags.md and the golden files in testdata")

// The text of docs/flags.md before the "Commands" heading is handwritten; the rest is generated from the flag definitions.
func TestFlagReferenceMatchesHelp(t *testing.T) {
	const path, heading = "../../docs/flags.md", "## Commands\n"
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	intro, actual, _ := strings.Cut(strings.ReplaceAll(string(page), "\r\n", "\n"), heading)
	expected := renderFlagTables(t)
	if *shouldUpdate {
		err, actual = os.WriteFile(path, []byte(intro+heading+expected), 0o644), expected
	}
	if diff := cmp.Diff(expected, actual); diff != "" || err != nil {
		t.Errorf("run this test with -update (error %v):\n%s", err, diff)
	}
}

func renderFlagTables(t *testing.T) string {
	command, err := parseArgs(&cli{}, []string{"version"})
	if err != nil {
		t.Fatal(err)
	}
	type row struct {
		isTuning    bool
		name, cells string
	}
	var rows []row
	commandsByRow := map[row][]string{}
	addRows := func(node *kong.Node, commandPath string) {
		for _, commandFlag := range node.Flags {
			if commandFlag.Hidden || commandFlag.Name == "help" {
				continue
			}
			flagRow := row{commandFlag.Group != nil, commandFlag.Name, fmt.Sprintf("| `--%s` | %s | %s |", commandFlag.Name, formatCodeSpan(commandFlag.Default), strings.ReplaceAll(commandFlag.Help, "|", `\|`))}
			if commandsByRow[flagRow] = append(commandsByRow[flagRow], commandPath); len(commandsByRow[flagRow]) == 1 {
				rows = append(rows, flagRow)
			}
		}
	}
	page := new(strings.Builder)
	page.WriteString("\n| Command | What it does |\n|---|---|\n")
	addRows(command.Model.Node, "all")
	for _, topLevelCommand := range command.Model.Children {
		for _, node := range slices.Concat([]*kong.Node{topLevelCommand}, topLevelCommand.Children) {
			addRows(node, node.Path())
			if node.Leaf() {
				fmt.Fprintf(page, "| `kvrelay %s` | %s |\n", node.Path(), node.Help)
			}
		}
	}
	slices.SortStableFunc(rows, func(a, b row) int { return strings.Compare(a.name, b.name) })
	for i, title := range []string{"Everyday flags", "Tuning flags"} {
		fmt.Fprintf(page, "\n## %s\n\n| Flag | Default | Meaning | Commands |\n|---|---|---|---|\n", title)
		for _, flagRow := range rows {
			if flagRow.isTuning == (i == 1) {
				fmt.Fprintf(page, "%s %s |\n", flagRow.cells, strings.Join(commandsByRow[flagRow], ", "))
			}
		}
	}
	return page.String()
}

func formatCodeSpan(text string) string {
	if text == "" {
		return ""
	}
	return "`" + text + "`"
}
