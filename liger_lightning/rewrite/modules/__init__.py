"""Each kind of module that can be rewritten: how it is recognised, and what runs in its place."""
