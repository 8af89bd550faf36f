"""For each kind of module that can be rewritten, this package recognises it and has what runs in its place."""
