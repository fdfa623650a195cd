"""Starting a run, the branch, from any step of another run, its parent.

A run's life is a list of *stages*, each a config and the steps that were made under it. A branch
inherits its parent's stages up to the branch point, and then has one of its own. If the parent has
no checkpoint at that point, the branch *replays* the inherited stages from an earlier one.

`resolve` turns a command line into the branch's config, by the rules in `changes` and `parent`.
`start` fills the branch's folder and begins each stage, and `lineage` stores the inherited ones.
At the branch point, `data_transition` moves the place in the data and `callbacks` sets the rates.
"""
