package hub

import (
	"fmt"
	"os"
	"path/filepath"

	"kvrelay/internal/hub/weights"
)

const configFile = "config.json"

// A fileSource reports whether the model has the file name, and makes the file available in
// the model directory if it can.
type fileSource func(name string) (isFound bool, err error)

// collectFiles calls ensureFile for every file that kvrelay reads. The weights are last, so
// that an unsupported model is rejected before they are downloaded, and a directory with
// weights has all other files.
func collectFiles(directory string, opts Options, ensureFile fileSource) error {
	if err := ensureFile.requireFile(configFile, "specify a model in the transformers format"); err != nil {
		return err
	}
	if opts.CheckConfig != nil {
		config, err := os.ReadFile(filepath.Join(directory, configFile))
		if err != nil {
			return err
		}
		if err := opts.CheckConfig(config); err != nil {
			return err
		}
	}
	if err := ensureFile.requireFile("tokenizer.json", "choose a model that has one, or write it with transformers' save_pretrained"); err != nil {
		return err
	}
	for _, optionalName := range []string{"generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.json"} {
		if _, err := ensureFile(optionalName); err != nil {
			return err
		}
	}
	if err := collectTemplates(ensureFile); err != nil {
		return err
	}
	if opts.NoWeights {
		return nil
	}
	return collectWeights(directory, ensureFile)
}

// collectTemplates requests the tool template only if chat_template.jinja exists, because
// transformers saves the two together.
func collectTemplates(ensureFile fileSource) error {
	isFound, err := ensureFile("chat_template.jinja")
	if isFound && err == nil {
		_, err = ensureFile("additional_chat_templates/tool_use.jinja")
	}
	return err
}

func collectWeights(directory string, ensureFile fileSource) error {
	names, err := weights.SelectFiles(directory, ensureFile)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := ensureFile.requireFile(name, "the shard index lists it, so get a complete copy of the model"); err != nil {
			return err
		}
	}
	return nil
}

// A MissingFileError is the name of a required file that a model does not have.
type MissingFileError string

func (name MissingFileError) Error() string { return "the model has no " + string(name) }

func (ensureFile fileSource) requireFile(name, remedy string) error {
	isFound, err := ensureFile(name)
	if err == nil && !isFound {
		return fmt.Errorf("%w; %s", MissingFileError(name), remedy)
	}
	return err
}
