package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/alecthomas/kong"
	"github.com/rs/zerolog"

	"kvrelay/engine/native/cpu"
	"kvrelay/internal/config"
	"kvrelay/internal/gateway"
	"kvrelay/internal/hub"
)

type pullCmd struct {
	Names      []string      `arg:"" optional:"" name:"id" help:"Hub ids, each with an optional @revision. Default: --model, --draft-model and the config file's models."`
	NoWeights  bool          `name:"no-weights" help:"Download only what a gateway needs: the configuration, the tokenizer and the chat template."`
	Model      string        `name:"model" default:"${model}" help:"Model to download if there is no argument."`
	DraftModel string        `name:"draft-model" placeholder:"MODEL" help:"Draft model to download if there is no argument."`
	Models     pullModelList `name:"models" hidden:"" help:"More models; only in the --config file."`
}

// A pullModelList has only the keys that select downloads, so an image build needs no worker's address or key.
type pullModelList modelList

// Decode implements [kong.MapperValue].
func (l *pullModelList) Decode(ctx *kong.DecodeContext) (err error) {
	*l, err = config.DecodeModelList[modelItemFlags](ctx, []string{"model", "draft-model", "engine", "mode"}, getModelVars(""))
	return err
}

// A download is a model to resolve, with or without its weights.
type download struct {
	model      string
	hasWeights bool
}

// Run prints the directory of each model on a line of its own.
func (c *pullCmd) Run(ctx context.Context, command *kong.Context, root *cli, log zerolog.Logger) error {
	downloads, err := c.listDownloads(root.scope)
	if err != nil {
		return err
	}
	for _, item := range downloads {
		options := getDownloadOptions(log)
		if options.ShouldRefresh, options.NoWeights = true, !item.hasWeights; item.hasWeights {
			options.CheckConfig = checkNativeConfig
		}
		directory, err := hub.Resolve(ctx, item.model, options)
		if err != nil {
			return err
		}
		fmt.Fprintln(command.Stdout, directory)
	}
	return nil
}

// checkNativeConfig prevents the download of weights that the native engine cannot load.
func checkNativeConfig(configJSON []byte) error {
	if _, err := cpu.ParseConfig(configJSON); err != nil {
		return fmt.Errorf("%w; for a gateway in front of vLLM, add --no-weights", err)
	}
	return nil
}

// listDownloads returns the arguments or, if there are none, the distinct models that the settings name.
func (c *pullCmd) listDownloads(scope config.Scope) (downloads []download, _ error) {
	if len(c.Names) > 0 {
		for _, name := range c.Names {
			downloads = append(downloads, download{name, !c.NoWeights})
		}
		return downloads, nil
	}
	addDownload := func(item download) {
		if !slices.Contains(downloads, item) {
			downloads = append(downloads, item)
		}
	}
	addLocalModel := func(model, draftModel string) {
		if addDownload(download{model, !c.NoWeights}); draftModel != "" && !c.NoWeights {
			addDownload(download{draftModel, true})
		}
	}
	if modelList(c.Models).servesTopLevelModel(scope) {
		addLocalModel(c.Model, c.DraftModel)
	}
	for _, item := range c.Models {
		flags := &item.Flags
		needsFiles, err := gateway.NeedsModelFiles(flags.toRemoteModelConfig())
		switch {
		case err != nil:
			return nil, item.AnnotateError(err)
		case !hasWorkerKeys(item.Scope) && flags.Engine == "native":
			addLocalModel(flags.Model, flags.DraftModel)
		case needsFiles:
			addDownload(download{flags.Model, false})
		}
	}
	return downloads, nil
}
