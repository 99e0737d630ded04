"""A model's files in a folder: finding, opening, saving and converting them.

Reading:     `names`, `tree`, `discovery`, `weight_sets`
Saving:      `staging`, over the journal in `commit` and the `locks`; `safeguard` says what may be replaced
Converting:  `conversion` to a copy; `in_place`, with `origins` for its undo
Beside them: the `guard` in config.json, Trainer's `rotation`, and the file system itself in `disk`
"""
