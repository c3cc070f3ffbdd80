package main

// A chatPrompt is one user message of the --chat benchmark.
type chatPrompt struct{ kind, text string }

//nolint:misspell // One prompt asks for the correction of its misspellings.
func listChatPrompts() []chatPrompt {
	return []chatPrompt{
		{"chat", "I have just moved to a city where I know nobody. What are some good ways to make friends as an adult?"},
		{"story", "Write a short story about a night-shift baker who finds a key inside a sack of flour."},
		{"arithmetic", "A cinema sells 48 adult tickets at $12 each and 35 child tickets at $7 each. Its costs are $390. Work out its profit step by step."},
		{"new code", "Write a Python function that merges overlapping intervals, with a docstring. Reply with the code only."},
		{"JSON", "Give me a JSON array of four rivers. Each has the fields name, continent, length_km and mouth. Reply with the JSON only."},
		{"editing text", `Correct the spelling mistakes in this paragraph, change nothing else, and reply with the corrected paragraph only.

The commitee met on Thursday to review the plans for the new footbridge. Several residents were worried that the building work would block the only road to the school, ` +
			`so the engineer agreed to seperate the project into two phases. The first will begin in March and should be finished before the summer holidays. ` +
			`The second depends on a grant that the council has not yet recieved, and will be discussed again in the autumn.`},
		{"editing code", `Rename the variable cfg to settings in this code, and reply with the complete code only.

def load_settings(path, overrides=None):
    with open(path, encoding="utf-8") as handle:
        cfg = json.load(handle)
    for key, value in (overrides or {}).items():
        if key not in DEFAULTS:
            raise KeyError(f"unknown option: {key}")
        cfg[key] = value
    missing = [key for key in REQUIRED if key not in cfg]
    if missing:
        raise ValueError("missing options: " + ", ".join(missing))
    logger.info("loaded %d options from %s", len(cfg), path)
    return cfg`},
	}
}
